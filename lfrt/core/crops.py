"""The views that a command takes from a stored grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import PIXEL_DTYPES, luma, to_unit
from lfrt.core.encoding import Encoding, FileFacts
from lfrt.core.errors import Error
from lfrt.core.grid import Grid, GridShape, holds_shape, shape_text


@dataclass(frozen=True)
class Stored:
    """A light field whose views are decoded only when they are asked for."""

    path: Path
    grid: tuple[int, int]
    take: Callable[[Sequence[int], Sequence[int]], NDArray[Any]]  # view rows, view columns
    facts: Callable[[], FileFacts] = FileFacts

    def view_pixels(self) -> int:
        """It decodes one view to find out."""
        height, width = self.take([0], [0]).shape[2:4]
        return int(height * width)

    def as_row(self, order: Sequence[int] | None = None) -> "Stored":
        """With its views, counted row by row, side by side in that order."""
        numbers = np.arange(self.grid[0] * self.grid[1]) if order is None else np.array(order)

        def take(rows: Sequence[int], columns: Sequence[int]) -> NDArray[Any]:
            views = self.take(range(self.grid[0]), range(self.grid[1]))
            return views.reshape(1, -1, *views.shape[2:])[:, numbers[list(columns)]]

        return replace(self, grid=(1, len(numbers)), take=take)

    def encoding(self, views: NDArray[Any], bits: int | None = None) -> Encoding:
        """Of views that were taken from it. `bits` is what the user stated."""
        return Encoding.of(views, bits, self.facts(), self.path)


def cameras_of(stored: Stored, grid: Grid) -> NDArray[Any]:
    """The stored views themselves if they are the cameras'; else those of its central scene."""
    if stored.grid != grid.cameras and not holds_shape(stored.grid, grid.scene):
        own = f"{shape_text(grid.cameras)}, or " if grid.cameras != grid.scene else ""
        follows_live = (stored.grid, grid.cameras) == ((2, 2), (7, 7))
        remedy = " Put `--model live` before it." if follows_live else ""
        raise Error(
            f"{stored.path} holds {shape_text(stored.grid)} views. This model takes {own}a grid "
            f"of at least {shape_text(grid.scene)}.{remedy}"
        )
    return _as_pixels(stored, stored.take(*grid.within(stored.grid)))


def truth_of(stored: Stored, shape: GridShape) -> NDArray[Any]:
    """That many views from the centre."""
    if not holds_shape(stored.grid, shape):
        raise Error(
            f"{stored.path} holds {shape_text(stored.grid)} views, so it has no ground truth. "
            f"Use a scene of at least {shape_text(shape)}."
        )
    return cameras_of(stored, Grid.of(shape, shape))


def luma_of(views: NDArray[Any]) -> NDArray[np.float32]:
    """(U, V, H, W[, C]) as float luma. Four axes are luma already."""
    return to_unit(views) if views.ndim == 4 else np.stack([luma(row) for row in views])


def _as_pixels(stored: Stored, views: NDArray[Any]) -> NDArray[Any]:
    if views.dtype.kind == "f":
        if not np.isfinite(views).all():
            raise Error(f"{stored.path} holds NaN or infinity. Replace those pixels.")
        return views if views.dtype in PIXEL_DTYPES else views.astype(np.float32)
    if views.dtype not in PIXEL_DTYPES:
        raise Error(f"{stored.path} holds {views.dtype}. Save it as uint8, uint16 or float.")
    return views
