"""From views to what people look at: a refocused picture, and a quilt for a 3D display.

Disparity is in pixels for each step between views, as in an engine's maps. A point that moves left
from one view column to the next has a positive one.
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.depth_order import Parallax, parallax
from lfrt.core.encoding import Encoding
from lfrt.core.errors import Error
from lfrt.core.intake import exposed_luma

QUILT_GRID = (6, 8)  # rows and columns, as a Looking Glass Portrait has them
QUILT_SIDE = 4096  # at most


def _checked(views: Any, focus: float | None) -> NDArray[Any]:
    views = np.asarray(views)
    is_list = views.ndim == 4 and views.shape[3] in (1, 3)  # as `select` returns them
    views = views[None] if is_list else views
    if views.ndim not in (4, 5) or views.shape[4:] not in ((), (1,), (3,)) or not views.size:
        raise Error(f"Got shape {views.shape}. Pass (U, V, H, W, C) views, or one row of them.")
    check_focus(focus)
    return np.asarray(views)


def check_focus(focus: object) -> None:
    if focus is not None and not (isinstance(focus, Real) and math.isfinite(focus)):
        raise Error(f"A plane of focus is one disparity, in pixels for each view, not {focus!r}.")


def parallax_of(views: NDArray[Any], encoding: Encoding | None = None) -> Parallax:
    """Along the central row, from one end to the other."""
    steps = views.shape[1] - 1
    if not steps:
        return Parallax(0, 0, 0, 0)
    ends = views[None, len(views) // 2, [0, -1]]
    encoding = encoding or Encoding.of(ends)
    row = exposed_luma(ends, encoding)[0]
    low, middle, high, vote = parallax(row[0], row[1])
    if len(views) > 1:  # the central column has a say in which way is near
        column = exposed_luma(views[None, [0, -1], views.shape[1] // 2], encoding)[0]
        vote = (vote + parallax(column[0].T, column[1].T).vote) / 2
    return Parallax(low / steps, middle / steps, high / steps, vote)


def _shifted(view: NDArray[Any], down: float, right: float) -> NDArray[Any]:
    """With what lay this far down and to the right brought to the origin."""
    if not (down or right):
        return view
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    matrix = np.array([[1, 0, right], [0, 1, down]], float)
    source = view.astype(np.float32) if view.dtype == np.float16 else view
    moved = cv2.warpAffine(
        source, matrix, view.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE
    )
    return np.asarray(moved, view.dtype).reshape(view.shape)


def converged(views: NDArray[Any], places: Sequence[Sequence[int]], focus: float) -> NDArray[Any]:
    """These views, each moved by whole pixels or less so that the plane of focus stays still."""
    centre = (np.array(views.shape[:2]) - 1) / 2
    return np.stack([_shifted(views[u, v], *(focus * (centre - (u, v)))) for u, v in places])


def refocus(views: NDArray[Any], disparity: float | None = None) -> NDArray[Any]:
    """One picture, sharp at this disparity and blurred elsewhere.

    The default is the scene's middle.
    """
    views = _checked(views, disparity)
    disparity = parallax_of(views).middle if disparity is None else disparity
    centre = (np.array(views.shape[:2]) - 1) / 2
    total = np.zeros(views.shape[2:], np.float32)
    for place in np.ndindex(views.shape[:2]):
        total += _shifted(views[place], *(disparity * (centre - place)))
    total /= len(views) * views.shape[1]
    return (total if views.dtype.kind == "f" else np.rint(total)).astype(views.dtype)


def quilt_grid(count: int) -> tuple[int, int]:
    return QUILT_GRID if count == QUILT_GRID[0] * QUILT_GRID[1] else (1, count)


def quilt(views: NDArray[Any], focus: float | None = None, near: int | None = None) -> NDArray[Any]:
    """The central row of views as one image, from the bottom left to the top right.

    A display wants the leftmost camera first, where near things move left from view to view.
    `near` is the sign of the disparity toward the cameras. By default, occlusions tell it.
    """
    views = _checked(views, focus)
    if near not in (None, -1, 0, 1):
        raise Error(f"`near` is 1 or -1, not {near!r}.")
    if focus is None or near is None:
        found = parallax_of(views)
        focus = found.middle if focus is None else focus
        near = found.near if near is None else near
    row = views[None, len(views) // 2]
    tiles = list(converged(row, list(np.ndindex(row.shape[:2])), focus)[:: -1 if near < 0 else 1])
    (rows, columns) = quilt_grid(len(tiles))
    (height, width) = views.shape[2:4]
    if (fit := QUILT_SIDE / max(rows * height, columns * width)) < 1:
        size = [max(2, int(side * fit) // 2 * 2) for side in (width, height)]
        wide = np.float32 if views.dtype == np.float16 else views.dtype
        tiles = [
            cv2.resize(tile.astype(wide), size, interpolation=cv2.INTER_AREA) for tile in tiles
        ]
    image = np.vstack([np.hstack(tiles[r * columns :][:columns]) for r in reversed(range(rows))])
    return image.astype(views.dtype).reshape(*image.shape[:2], *views.shape[4:])
