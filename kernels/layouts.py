"""Layout changes on either device.

Views are (U, V, H, W, C), a mosaic is (U·H, V·W, C) and a MacPI is (H·U, W·V, C).
Each function fills its last argument.
"""

from collections.abc import Sequence

from lfrt.core.arrays import Array
from lfrt.core.grid import GridShape
from lfrt.core.layouts import to_views
from lfrt.kernels.ops import Ops


def _mosaic_as_views(mosaic: Array, grid: Sequence[int]) -> Array:
    return to_views(mosaic, "mosaic", (grid[0], grid[1]))


def views_to_mosaic(ops: Ops, views: Array, mosaic: Array) -> None:
    ops.copy(views, _mosaic_as_views(mosaic, views.shape[:2]))


def mosaic_to_views(ops: Ops, mosaic: Array, views: Array) -> None:
    ops.copy(_mosaic_as_views(mosaic, views.shape[:2]), views)


def views_to_macpi(ops: Ops, views: Array, macpi: Array) -> None:
    u, v, h, w, c = views.shape
    ops.shuffle(views[None], macpi.reshape(1, h, u, w, v, c))


def macpi_to_views(ops: Ops, macpi: Array, views: Array) -> None:
    u, v, h, w, c = views.shape
    ops.unshuffle(macpi.reshape(1, h, u, w, v, c), views[None])


def mosaic_to_macpi(ops: Ops, mosaic: Array, grid: GridShape, macpi: Array) -> None:
    views_to_macpi(ops, _mosaic_as_views(mosaic, grid), macpi)


def macpi_to_mosaic(ops: Ops, macpi: Array, grid: GridShape, mosaic: Array) -> None:
    macpi_to_views(ops, macpi, _mosaic_as_views(mosaic, grid))


def pixel_shuffle(ops: Ops, planes: Array, image: Array) -> None:
    """(C·r², H, W) to (C, H·r, W·r), as PyTorch orders it."""
    ops.shuffle(*_shuffle_pair(planes, image))


def pixel_unshuffle(ops: Ops, image: Array, planes: Array) -> None:
    ops.unshuffle(*reversed(_shuffle_pair(planes, image)))


def _shuffle_pair(planes: Array, image: Array) -> tuple[Array, Array]:
    _, h, w = planes.shape
    c = image.shape[0]
    r = image.shape[1] // h
    return planes.reshape(c, r, r, h, w, 1), image.reshape(c, h, r, w, r, 1)
