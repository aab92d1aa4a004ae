"""The ways a light field is laid out in memory. Axes are always (U, V, H, W[, C]).

mosaic  (U·H, V·W)   pixel (y, x) of view (u, v) is at (u·H + y, v·W + x)
macpi   (H·U, W·V)   it is at (y·U + u, x·V + v)
stack   (U·V, H, W)  it is at (u·V + v, y, x)
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.limits import MAX_VIEWS

Layout = Literal["mosaic", "macpi", "stack"]


def checked_grid(grid: Any) -> tuple[int, int]:
    if np.shape(grid) != (2,) or not all(n in range(1, MAX_VIEWS + 1) for n in grid):
        raise Error(f"The grid is two numbers from 1 to {MAX_VIEWS}, not {grid}.")
    return int(grid[0]), int(grid[1])


def from_views(views: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Lay (U, V, H, W, ...) out as one image, or as a stack of views."""
    u, v, h, w, *rest = views.shape
    if layout == "stack":
        return views.reshape(u * v, h, w, *rest)
    order = (0, 2, 1, 3) if layout == "mosaic" else (2, 0, 3, 1)
    return views.transpose(*order, *range(4, views.ndim)).reshape(u * h, v * w, *rest)


def to_views(image: NDArray[Any], layout: Layout, grid: tuple[int, int]) -> NDArray[Any]:
    """The inverse of `from_views`."""
    u, v = grid
    if layout == "stack":
        return image.reshape(u, v, *image.shape[1:])
    rows, columns, *rest = image.shape
    if u < 1 or v < 1 or rows % u or columns % v:
        raise Error(
            f"A {columns}x{rows} {layout} does not divide into {u}x{v} views. Check the grid."
        )
    trailing = range(4, 4 + len(rest))
    if layout == "mosaic":
        return image.reshape(u, rows // u, v, columns // v, *rest).transpose(0, 2, 1, 3, *trailing)
    return image.reshape(rows // u, u, columns // v, v, *rest).transpose(1, 3, 0, 2, *trailing)


def captured(views: NDArray[Any], views_in: int) -> NDArray[Any]:
    """The cameras' views of a dense (OUT, OUT, ...) grid."""
    indices = captured_indices(views_in, len(views))
    return views[np.ix_(indices, indices)]


def captured_indices(views_in: int, views_out: int) -> list[int]:
    """Where, along one axis of the output grid, the captured views sit."""
    if views_in == views_out:
        return list(range(views_in))
    if not 2 <= views_in < views_out or (views_out - 1) % (views_in - 1):
        raise Error(
            f"{views_in}x{views_in} views do not sit evenly on a {views_out}x{views_out} grid. "
            "Choose IN:OUT so that IN is at least 2 and IN - 1 divides OUT - 1, as in 2:7 or 3:9."
        )
    return list(range(0, views_out, (views_out - 1) // (views_in - 1)))


def blend(cameras: NDArray[Any], side: int) -> NDArray[Any]:
    """The plainest dense grid: each view is a bilinear blend of the cameras' views."""
    flat = cameras.reshape(len(cameras) ** 2, -1)
    return np.reshape(blend_weights(len(cameras), side) @ flat, (side, side, *cameras.shape[2:]))


def blend_weights(views_in: int, views_out: int) -> NDArray[np.float32]:
    """(OUT², IN²) weights that interpolate every view bilinearly from the captured ones."""
    cameras = captured_indices(views_in, views_out)
    axis = np.stack([np.interp(range(views_out), cameras, one) for one in np.eye(views_in)], 1)
    return np.kron(axis, axis).astype(np.float32)
