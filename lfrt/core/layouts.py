"""The ways a light field is laid out in memory. Axes are always (U, V, H, W[, C]).

mosaic  (U·H, V·W)   pixel (y, x) of view (u, v) is at (u·H + y, v·W + x)
macpi   (H·U, W·V)   it is at (y·U + u, x·V + v)
stack   (U·V, H, W)  it is at (u·V + v, y, x)
"""

from typing import Any, Literal

from numpy.typing import NDArray

from lfrt.core.errors import Error

Layout = Literal["mosaic", "macpi", "stack"]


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
