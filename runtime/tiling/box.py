"""`Box`: a rectangle of pixels, which also indexes an array."""

from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    rows: slice
    columns: slice

    def within(self, outer: "Box") -> "Box":
        return Box(
            *(slice(a.start - b.start, a.stop - b.start) for a, b in zip(self, outer, strict=True))
        )

    def scaled(self, factor: int) -> "Box":
        return Box(*(slice(axis.start * factor, axis.stop * factor) for axis in self))

    def reduced(self, factor: int) -> "Box":
        return Box(*(slice(axis.start // factor, -(-axis.stop // factor)) for axis in self))

    def widened(self, margin: int) -> "Box":
        return Box(*(slice(max(0, axis.start - margin), axis.stop + margin) for axis in self))

    def pieces(self, height: int, width: int) -> Iterator["Box"]:
        """That cover it, each of at most this size."""
        for top in range(self.rows.start, self.rows.stop, height):
            for left in range(self.columns.start, self.columns.stop, width):
                piece = Box(slice(top, top + height), slice(left, left + width))
                yield piece.clipped(self.rows.stop, self.columns.stop)

    def clipped(self, height: int, width: int) -> "Box":
        ends = zip(self, (height, width), strict=True)
        return Box(*(slice(min(axis.start, end), min(axis.stop, end)) for axis, end in ends))

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start
