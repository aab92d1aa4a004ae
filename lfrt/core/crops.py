"""The views that a command takes from a stored grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import PIXEL_DTYPES, luma, to_unit
from lfrt.core.encoding import Encoding, FileFacts
from lfrt.core.errors import Error
from lfrt.core.layouts import captured_indices


@dataclass(frozen=True)
class Stored:
    """A light field whose views are decoded only when they are asked for."""

    path: Path
    grid: tuple[int, int]
    take: Callable[[Sequence[int], Sequence[int]], NDArray[Any]]  # view rows, view columns
    facts: Callable[[], FileFacts] = FileFacts

    def encoding(self, views: NDArray[Any], bits: int | None = None) -> Encoding:
        """Of views that were taken from it. `bits` is what the user stated."""
        return Encoding.of(views, bits, self.facts(), self.path)


def cameras_of(stored: Stored, views_in: int, views_out: int) -> NDArray[Any]:
    """The grid itself if it is the cameras'; else their places in the central OUT x OUT."""
    if stored.grid == (views_in, views_in):
        return _as_pixels(stored, stored.take(range(views_in), range(views_in)))
    views_out = max(views_in, views_out)
    if min(stored.grid) < views_out:
        own = f"{views_in}x{views_in}, or " if views_in < views_out else ""
        chain = " Put `--model live` before it." if (stored.grid, views_in) == ((2, 2), 7) else ""
        raise Error(
            f"{stored.path} holds {stored.grid[0]}x{stored.grid[1]} views. This model takes "
            f"{own}a grid of at least {views_out}x{views_out}.{chain}"
        )
    return _central(stored, views_out, captured_indices(views_in, views_out))


def truth_of(stored: Stored, views_out: int) -> NDArray[Any]:
    """The central OUT x OUT views."""
    if min(stored.grid) < views_out:
        raise Error(
            f"{stored.path} holds {stored.grid[0]}x{stored.grid[1]} views, so it has no ground "
            f"truth. Use a scene of at least {views_out}x{views_out}."
        )
    return _central(stored, views_out, list(range(views_out)))


def luma_of(views: NDArray[Any]) -> NDArray[np.float32]:
    """(U, V, H, W[, C]) as float luma. Four axes are luma already."""
    return to_unit(views) if views.ndim == 4 else np.stack([luma(row) for row in views])


def _central(stored: Stored, side: int, indices: list[int]) -> NDArray[Any]:
    rows, columns = ([(length - side) // 2 + index for index in indices] for length in stored.grid)
    return _as_pixels(stored, stored.take(rows, columns))


def _as_pixels(stored: Stored, views: NDArray[Any]) -> NDArray[Any]:
    if views.dtype.kind == "f":
        if not np.isfinite(views).all():
            raise Error(f"{stored.path} holds NaN or infinity. Replace those pixels.")
        return views if views.dtype in PIXEL_DTYPES else views.astype(np.float32)
    if views.dtype not in PIXEL_DTYPES:
        raise Error(f"{stored.path} holds {views.dtype}. Save it as uint8, uint16 or float.")
    return views
