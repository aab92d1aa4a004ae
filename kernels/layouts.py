"""Layout changes on either device: `ops` is the `twins` module or a `Launcher`.

Views are (U, V, H, W, C), a mosaic is (U·H, V·W, C) and a MacPI is (H·U, W·V, C).
Each function fills its last argument.
"""

from typing import Any


def mosaic_as_views(mosaic: Any, grid: tuple[int, int]) -> Any:
    rows, columns, channels = mosaic.shape
    split = mosaic.reshape(grid[0], rows // grid[0], grid[1], columns // grid[1], channels)
    return split.transpose(0, 2, 1, 3, 4)


def views_to_mosaic(ops: Any, views: Any, mosaic: Any) -> None:
    ops.copy(views, mosaic_as_views(mosaic, views.shape[:2]))


def mosaic_to_views(ops: Any, mosaic: Any, views: Any) -> None:
    ops.copy(mosaic_as_views(mosaic, views.shape[:2]), views)


def views_to_macpi(ops: Any, views: Any, macpi: Any) -> None:
    u, v, h, w, c = views.shape
    ops.shuffle(views[None], macpi.reshape(1, h, u, w, v, c))


def macpi_to_views(ops: Any, macpi: Any, views: Any) -> None:
    u, v, h, w, c = views.shape
    ops.unshuffle(macpi.reshape(1, h, u, w, v, c), views[None])


def mosaic_to_macpi(ops: Any, mosaic: Any, grid: tuple[int, int], macpi: Any) -> None:
    views_to_macpi(ops, mosaic_as_views(mosaic, grid), macpi)


def macpi_to_mosaic(ops: Any, macpi: Any, grid: tuple[int, int], mosaic: Any) -> None:
    macpi_to_views(ops, macpi, mosaic_as_views(mosaic, grid))


def pixel_shuffle(ops: Any, planes: Any, image: Any) -> None:
    """(C·r², H, W) to (C, H·r, W·r), as PyTorch orders it."""
    ops.shuffle(*_shuffle_pair(planes, image))


def pixel_unshuffle(ops: Any, image: Any, planes: Any) -> None:
    ops.unshuffle(*reversed(_shuffle_pair(planes, image)))


def _shuffle_pair(planes: Any, image: Any) -> tuple[Any, Any]:
    (_, h, w), c = planes.shape, image.shape[0]
    r = image.shape[1] // h
    return planes.reshape(c, r, r, h, w, 1), image.reshape(c, h, r, w, r, 1)
