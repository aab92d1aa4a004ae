"""The ways a light field is laid out in memory. Axes are always (U, V, H, W[, C]).

mosaic  (U·H, V·W)   pixel (y, x) of view (u, v) is at (u·H + y, v·W + x)
macpi   (H·U, W·V)   it is at (y·U + u, x·V + v)
stack   (U·V, H, W)  it is at (u·V + v, y, x)
"""

from typing import Any, Literal, TypeVar, cast

from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape

Layout = Literal["mosaic", "macpi", "stack"]
SomeArray = TypeVar("SomeArray", bound=Array)


def from_views(views: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """Lay (U, V, H, W, ...) out as one image, or as a stack of views."""
    u, v, h, w, *rest = views.shape
    if layout == "stack":
        return views.reshape(u * v, h, w, *rest)
    order = (0, 2, 1, 3) if layout == "mosaic" else (2, 0, 3, 1)
    return views.transpose(*order, *range(4, views.ndim)).reshape(u * h, v * w, *rest)


def to_views(image: SomeArray, layout: Layout, grid: GridShape) -> SomeArray:
    """The inverse of `from_views`. It only changes strides, so the image may be on a GPU."""
    u, v = grid
    if layout == "stack":
        return cast(SomeArray, image.reshape(u, v, *image.shape[1:]))
    rows, columns, *rest = image.shape
    if u < 1 or v < 1 or rows % u or columns % v:
        raise Error(
            f"A {columns}x{rows} {layout} does not divide into {u}x{v} views. Check the grid."
        )
    if layout == "mosaic":
        split = image.reshape(u, rows // u, v, columns // v, *rest)
        order = (0, 2, 1, 3)
    else:
        split = image.reshape(rows // u, u, columns // v, v, *rest)
        order = (1, 3, 0, 2)
    return cast(SomeArray, split.transpose(*order, *range(4, split.ndim)))
