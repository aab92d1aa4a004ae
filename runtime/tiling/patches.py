"""The field's protocol for a network of one size, as BasicLFSR's test has it.

The frame is mirrored at its edges. Patches overlap by half, and each gives its centre.
"""

from collections.abc import Iterator


def patch_spans(size: int, patch: int) -> Iterator[tuple[slice, slice]]:
    """(window, interior) along one axis. A window may lie partly outside the frame."""
    step = max(1, patch // 2)
    border = (patch - step) // 2
    for start in range(0, size, step):
        yield slice(start - border, start - border + patch), slice(start, min(start + step, size))


def mirrored_runs(window: slice, size: int) -> Iterator[tuple[slice, slice, int]]:
    """A window in pieces: each one's place in it, its pixels in the frame, and their direction."""
    start = window.start
    while start < window.stop:
        copy, offset = divmod(start, size)
        length = min(size - offset, window.stop - start)
        first, direction = (size - offset - length, -1) if copy % 2 else (offset, 1)
        place = start - window.start
        yield slice(place, place + length), slice(first, first + length), direction
        start += length
