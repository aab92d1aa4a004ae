"""`views.py` on a CPU: compiled by Numba, sixteen pixels at a time, on every core."""

import inspect
import math
from collections import namedtuple
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from lfrt.core.threads import for_each
from lfrt.kernels import lanes, primitives, twins, views
from lfrt.kernels.cpu_compiler import INLINED, cpu_kernel
from lfrt.kernels.pixels import Frame
from lfrt.kernels.primitives import SURFACE_PLANES, Scene, axes_of, minimum, to_float
from lfrt.kernels.view_jobs import Drawing, ViewMaps
from lfrt.kernels.views import Aim, Aims, aspect_of, clamp, view_pixel

ROWS_A_TASK = 8
PACKED_ROWS_A_TASK = 128


def register_functions(module: ModuleType) -> None:
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__:
            register_jitable(**INLINED)(function)


for _function in (primitives.saturate, primitives.nearest):
    register_jitable(**INLINED)(_function)
register_functions(views)


class Colouring(NamedTuple):
    to_pixels: NDArray[np.float32]  # 3x4, from YCbCr
    white: float  # where integers saturate; 0 for floats
    disparity_scale: float


# With the surface as (cameras · its fields, H, W) too, for where the lanes read neighbours.
CpuScene = namedtuple("CpuScene", [*Scene._fields, "planes"], defaults=[None])


class CpuRenderer:
    cameras = 4

    def __init__(self, size: tuple[int, int], allocate: Callable[..., Any]) -> None:
        height, width = size
        self._scene = CpuScene(
            allocate([self.cameras, height, width, SURFACE_PLANES]),
            allocate([self.cameras, height, width, 2]),
            allocate([self.cameras, 2 * height, 2 * width, 1]),
            *axes_of(height, width),
            aspect=1.0,
            inverse_aspect=1.0,
            near=0.0,
        )

    def pack(self, view_maps: ViewMaps, frame: Frame) -> None:
        scene = self._scene
        cameras, height, width, _ = scene.surface.shape
        luma_rows = scene.luma.reshape(cameras, height, 2, width, 2)
        pairs = [
            (view_maps.surface, scene.surface),
            (view_maps.seeds, scene.seeds),
            (view_maps.fine[:, :2], luma_rows[:, :, 0]),
            (view_maps.fine[:, 2:], luma_rows[:, :, 1]),
        ]

        def pack_rows(top: int) -> None:
            for planes, pixels in pairs:
                _interleave(planes, pixels, top, min(height, top + PACKED_ROWS_A_TASK))

        for_each(pack_rows, range(0, height, PACKED_ROWS_A_TASK))
        aspect = aspect_of(*view_maps.unit.ravel(), scene.rows, scene.columns)
        self._scene = scene._replace(
            aspect=float(aspect),
            inverse_aspect=float(1 / aspect),
            near=view_maps.near.item(),
            planes=np.ascontiguousarray(view_maps.surface).reshape(-1, height, width),
        )

    def draw(self, drawing: Drawing, frame: Frame, top: int, left: int) -> None:
        picture = drawing.picture
        scale = twins.scale_of(frame)
        # Numba has no float16, and highlights are rare, so NumPy finishes both of those.
        is_direct = picture.dtype != np.float16 and scale.knee == math.inf
        colouring = Colouring(frame.colour.to_pixels, 0.0, drawing.disparity_scale)
        if is_direct:
            white = float(scale.limit) if frame.colour.is_integer else 0.0
            to_pixels = frame.colour.to_pixels / np.float32(scale.gain)
            colouring = colouring._replace(to_pixels=to_pixels, white=white)
        disparity = drawing.disparity
        if disparity is None:
            disparity = np.empty((*picture.shape[:3], 0), np.float32)

        def draw_strip(start: int) -> None:
            rows = np.s_[:, start : start + ROWS_A_TASK]
            target = picture[rows] if is_direct else np.zeros(picture[rows].shape, np.float32)
            targets = target, disparity[rows], drawing.non_finite.reshape(1)
            self.draw_rows(self._scene, drawing.aims, colouring, *targets, top + start, left)
            if not is_direct:
                with np.errstate(over="ignore"):
                    twins.store_pixels(target, picture[rows], frame)

        for_each(draw_strip, range(0, picture.shape[1], ROWS_A_TASK))

    def draw_rows(self, *arguments: Any) -> None:
        _draw_rows(*arguments)


@cpu_kernel
def _interleave(planes, pixels, top, bottom):
    """These rows of (N, C, H, W) into (N, H, W, C)."""
    for camera in range(planes.shape[0]):
        for row in range(top, bottom):
            for plane in range(planes.shape[1]):
                for column in range(planes.shape[3]):
                    pixels[camera, row, column, plane] = planes[camera, plane, row, column]


@register_jitable(**INLINED)
def aim_of(aims, view, camera):
    fields = aims[view, camera]
    return Aim(fields[0], fields[1], fields[2], fields[3])


@register_jitable(**INLINED)
def _write(target, view, row, column, channel, value):
    """From this column on, leaving out any lanes past the row's end."""
    for index in range(min(lanes.LANES, target.shape[2] - column)):
        target[view, row, column + index, channel] = lanes.lane(value, index)


@register_jitable(**INLINED)
def _channel(pixel, colouring, channel):
    mix = colouring.to_pixels[channel]
    value = mix[0] * pixel.luma + mix[1] * pixel.blue + mix[2] * pixel.red + mix[3]
    return clamp(value, 0.0, colouring.white) + 0.5 if colouring.white else value


@register_jitable(**INLINED)
def write_pixels(pixel, colouring, picture, disparity, non_finite, view, row, column):
    if not abs(pixel.luma) < math.inf:
        non_finite[0] = 1
    size = picture.itemsize
    is_packed = picture.shape[3] == 3 and picture.strides[2:] == (3 * size, size)
    if is_packed and column + lanes.LANES <= picture.shape[2]:
        channels = (
            _channel(pixel, colouring, 0),
            _channel(pixel, colouring, 1),
            _channel(pixel, colouring, 2),
        )
        lanes.store_interleaved(picture[view, row], column, channels)
    else:
        for channel in range(picture.shape[3]):
            _write(picture, view, row, column, channel, _channel(pixel, colouring, channel))
    if disparity.shape[3]:
        _write(disparity, view, row, column, 0, pixel.disparity * colouring.disparity_scale)


@cpu_kernel
def _draw_rows(scene, aims, colouring, picture, disparity, non_finite, top, left):
    """Row by row through all the views, so that the rows that they read stay in the cache."""
    last_column = scene.surface.shape[2] - 1
    for row in range(picture.shape[1]):
        y = to_float(lanes.lane_numbers() * 0 + (top + row))
        for view in range(picture.shape[0]):
            aim = Aims(
                aim_of(aims, view, 0),
                aim_of(aims, view, 1),
                aim_of(aims, view, 2),
                aim_of(aims, view, 3),
            )
            if aim.top_left.nearness == 0:
                continue
            for column in range(0, picture.shape[2], lanes.LANES):
                x = to_float(minimum(lanes.lane_numbers() + (left + column), last_column))
                pixel = view_pixel(scene, aim, y, x)
                write_pixels(pixel, colouring, picture, disparity, non_finite, view, row, column)
