"""A row of views as one image, for a 3D display."""

import logging
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lfrt.core.display.parallax import GUESSED, parallax_of
from lfrt.core.display.views import (
    Picture,
    Size,
    check_focus,
    check_near,
    checked_views,
    held_still,
    offsets_in,
    resized,
)
from lfrt.core.errors import Error
from lfrt.core.grid import as_shape

log = logging.getLogger("lfrt")

PORTRAIT = (8, 6)  # columns and rows, as a Looking Glass Portrait has them
USUAL_TILES = {math.prod(tiles): tiles for tiles in (PORTRAIT, (5, 9), (7, 7), (11, 6))}
LONGEST_SIDE = 4096


def check_aspect(aspect: object) -> None:
    if aspect is not None and not (isinstance(aspect, Real) and 0.1 <= float(aspect) <= 10):
        raise Error(f"An aspect is a width over a height, such as 0.5625, and not {aspect!r}.")


class QuiltLayout(NamedTuple):
    columns: int
    rows: int
    aspect: float  # of a tile: its width over its height
    tile: Size

    @classmethod
    def of(cls, count: int, size: Size, tiles: Any = None, aspect: float | None = None) -> Self:
        """For that many views of this size. `tiles` are its columns and rows."""
        columns, rows = USUAL_TILES.get(count, (count, 1)) if tiles is None else as_shape(tiles)
        if columns * rows != count:
            raise Error(
                f"A quilt of {columns}x{rows} takes {columns * rows} views in a row, and there are "
                f"{count}. Make that many, which the default model can."
            )
        aspect = aspect or size[1] / size[0]
        height, width = _largest_within(size, aspect)
        fit = min(1, LONGEST_SIDE / max(rows * height, columns * width))
        if (height, width) != size or fit < 1:  # a video needs even sides
            height, width = (max(2, int(side * fit) // 2 * 2) for side in (height, width))
        return cls(columns, rows, aspect, (height, width))

    @property
    def ending(self) -> str:
        """Of a file's name, from which a display's software reads the layout."""
        return f"_qs{self.columns}x{self.rows}a{round(self.aspect, 4 if self.aspect < 1 else 3)}"

    def shrink_for(self, size: Size) -> float:
        """The factor at which views of this size just fill a tile."""
        return self.tile[0] / _largest_within(size, self.aspect)[0]

    def assembled(self, row: Sequence[Picture], near: int) -> Picture:
        """From the bottom left to the top right. A display wants the leftmost camera first, where
        near things move left from view to view."""
        height, width = _largest_within(row[0].shape[:2], self.aspect)
        top, left = np.subtract(row[0].shape[:2], (height, width)) // 2
        middles = (view[top : top + height, left : left + width] for view in row[::near])
        tiles = [resized(middle, self.tile) for middle in middles]
        lines = [tiles[start : start + self.columns] for start in range(0, len(row), self.columns)]
        return np.vstack([np.hstack(line) for line in reversed(lines)])


def _largest_within(size: Sequence[int], aspect: float) -> Size:
    height, width = size
    return max(1, min(height, round(width / aspect))), max(1, min(width, round(height * aspect)))


def quilt(
    views: NDArray[Any],
    focus: float | None = None,
    near: int | None = None,
    *,
    tiles: tuple[int, int] | None = None,
    aspect: float | None = None,
) -> Picture:
    """The central row of views as one image, cut to what all of them hold.

    `near` is the sign of the disparity toward the cameras. By default, occlusions tell it.
    `tiles` are columns and rows, as displays name them, and `aspect` is a tile's shape.
    """
    views = checked_views(views)
    check_focus(focus)
    check_near(near)
    check_aspect(aspect)
    row = views[(len(views) - 1) // 2]
    layout = QuiltLayout.of(len(row), (row.shape[1], row.shape[2]), tiles, aspect)
    if focus is None or near is None:
        found = parallax_of(views)
        if near is None and found.is_guessed:
            remedy = f"If the quilt is inside out, pass near={-found.near}."
            log.warning("%s %s", GUESSED.format("these views"), remedy)
        focus = found.middle if focus is None else focus
        near = near or found.near
    shape = 1, len(row)
    still = held_still(list(row), offsets_in(shape, list(np.ndindex(shape))), focus)
    return layout.assembled(still, int(near))
