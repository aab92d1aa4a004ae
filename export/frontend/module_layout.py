"""Between the stages' planes and the tensors that a source module takes and returns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.layouts import Layout, from_views, to_views
from lfrt.export.graph import Values
from lfrt.kernels import twins
from lfrt.kernels.pixels import Frame, colour_for
from lfrt.runtime.bundle.manifest import POSITIONS, VIEWS, Geometry

LAYOUTS: dict[str, Layout] = {"mosaic": "mosaic", "macpi": "macpi", "stack": "stack"}
PLANES = "planes"  # our own pipelines take (IN², planes, H, W), as the stages do


def to_module_layout(planes: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """The stages' input (IN², planes, H, W) as the module takes it."""
    if geometry.positional or geometry.layout == PLANES:
        return planes
    views = planes.reshape(geometry.views_in, geometry.views_in, *planes.shape[2:])
    image = from_views(views, LAYOUTS[geometry.layout])
    return image[None] if geometry.layout == "stack" else image[None, None]


def from_module_layout(result: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """The module's result as the stages make it: (OUT², planes·scale², H, W)."""
    if geometry.positional:
        return result
    side, scale = geometry.views_out, geometry.scale
    if geometry.layout != PLANES:
        image = result[0] if geometry.layout == "stack" else result[0, 0]
        result = to_views(image, LAYOUTS[geometry.layout], (side, side))
    rows, columns = result.shape[2] // scale, result.shape[3] // scale
    split = result.reshape(-1, rows, scale, columns, scale).transpose(0, 2, 4, 1, 3)
    return split.reshape(side * side, -1, rows, columns)


def result_shape(geometry: Geometry, height: int, width: int) -> tuple[int, ...]:
    side, rows, columns = geometry.views_out, height * geometry.scale, width * geometry.scale
    if geometry.positional or geometry.layout == PLANES:
        return side * side, geometry.planes, rows, columns
    if geometry.layout == "stack":
        return 1, side * side, rows, columns
    return 1, 1, side * rows, side * columns


def dense_views(planes: NDArray[Any], geometry: Geometry, size: Sequence[int]) -> NDArray[Any]:
    """The stages' result as luma, (OUT, OUT, H·scale, W·scale), for views of this size."""
    side, scale, (rows, columns) = geometry.views_out, geometry.scale, planes.shape[2:]
    split = planes[:, : scale**2].reshape(side, side, scale, scale, rows, columns)
    views = split.transpose(0, 1, 4, 2, 5, 3).reshape(side, side, rows * scale, columns * scale)
    return views[:, :, : size[0] * scale, : size[1] * scale]


def graph_inputs(views: NDArray[Any], geometry: Geometry, wanted: int | None = None) -> Values:
    """What the runtime would feed the whole graph for this luma. `wanted` thins out the views."""
    cameras = list(views.reshape(-1, *views.shape[2:], 1))
    planes = np.empty(
        (len(cameras), geometry.planes, *map(geometry.padded, views.shape[2:])), np.float32
    )
    twins.gather(Frame(cameras, colour_for("luma", views.dtype)), planes, np.zeros(1, int))
    grid = np.array(list(np.ndindex(geometry.views_out, geometry.views_out)), np.float32)
    positions = grid[np.linspace(1, len(grid) - 2, wanted, dtype=int)] if wanted else grid
    return {VIEWS: planes, POSITIONS: positions} if geometry.positional else {VIEWS: planes}
