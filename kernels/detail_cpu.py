"""`detail.py` on a CPU: compiled by Numba, sixteen pixels at a time, on every core."""

import itertools
from collections import namedtuple
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.extending import intrinsic
from numpy.typing import NDArray

from lfrt.core.colour import store
from lfrt.core.threads import for_each
from lfrt.kernels import detail, lanes, primitives, twins
from lfrt.kernels.cpu_compiler import cpu_kernel
from lfrt.kernels.detail import Sketch, Source, Sources, detailed_pixel
from lfrt.kernels.lanes import FLOAT, FLOATS, INT, LANES
from lfrt.kernels.primitives import Colour, axis_of, minimum, to_float
from lfrt.kernels.view_jobs import Detailing
from lfrt.kernels.views import Aims, Blend, aspect_of
from lfrt.kernels.views_cpu import Colouring, aim_of, register_functions, write_pixels

ROWS_A_TASK = 32
LONG = ir.IntType(64)
AS_THEY_ARE = np.eye(3, 4, dtype=np.float32)

# By its address and strides, so that one compiled kernel takes any arrangement of its pixels.
# `kind` is a number of their type. Numba has no float16, so int16 stands for that.
CpuImage = namedtuple("CpuImage", ["kind", "address", "strides", "rows", "columns"])

register_functions(detail)


def _image(pixels: Any) -> CpuImage:
    height, width, channels = pixels.shape
    kind = np.int16(0) if pixels.dtype == np.float16 else pixels.dtype.type(0)
    strides = *pixels.strides[:2], pixels.strides[2] if channels > 1 else 0
    return CpuImage(kind, pixels.ctypes.data, strides, axis_of(height), axis_of(width))


def add_detail(job: Detailing) -> None:
    drawing: Any = job.drawing
    frame = job.frame
    sources = Sources(*map(Source, map(_image, frame.cameras), map(_image, job.shrunk)))
    aspect = aspect_of(*np.ravel(job.unit), *map(axis_of, job.unit_size))
    white = float(twins.scale_of(frame).limit) if frame.colour.is_integer else 0.0
    colouring = Colouring(AS_THEY_ARE, white, drawing.disparity_scale)
    disparity = drawing.disparity
    if disparity is None:
        disparity = np.empty((*drawing.picture.shape[:3], 0), np.float32)

    def add_to_strip(task: tuple[int, int]) -> None:
        start, view = task
        strip = np.s_[view : view + 1, start : start + ROWS_A_TASK]
        images = _image(job.sketch[view]), _image(job.sketch_disparity[view])
        numbers = map(float, (*job.sketch_corner, job.zoom, aspect))
        picture: NDArray[Any] = drawing.picture[strip]
        target = np.empty(picture.shape, np.float32) if picture.dtype == np.float16 else picture
        targets = target, disparity[strip], drawing.non_finite.reshape(1)
        sketch = Sketch(*images, *numbers)
        corner = frame.top + start, frame.left
        _add_to_rows(sources, drawing.aims[view:], sketch, colouring, *targets, *corner)
        if target is not picture:
            store(target, picture)

    starts = range(0, drawing.picture.shape[1], ROWS_A_TASK)
    for_each(add_to_strip, itertools.product(starts, np.flatnonzero(drawing.aims[:, 0, 3])))


@intrinsic
def _read_channel(_, image, rows, columns, channel):
    """Of each lane's pixel, as floats."""
    stored = {types.float32: FLOAT, types.int16: ir.HalfType()}.get(
        image[0], ir.IntType(image[0].bitwidth)
    )

    def emit(context, builder, call, values):
        _, address, strides, *_ = cgutils.unpack_tuple(builder, values[0])
        down, across, between = cgutils.unpack_tuple(builder, strides)
        start = builder.add(address, builder.mul(between, values[3]))
        start = builder.inttoptr(start, cgutils.voidptr_t)
        terms = [
            builder.mul(builder.sext(each, ir.VectorType(LONG, LANES)), lanes.spread(builder, step))
            for each, step in zip(values[1:3], (down, across), strict=True)
        ]
        offsets = builder.add(*terms)
        found = ir.VectorType(stored, LANES)(ir.Undefined)
        for lane in map(INT, range(LANES)):
            place = builder.gep(start, [builder.extract_element(offsets, lane)])
            value = builder.load(builder.bitcast(place, stored.as_pointer()), align=1)
            found = builder.insert_element(found, value, lane)
        widen = builder.uitofp if isinstance(stored, ir.IntType) else builder.fpext
        return widen(found, ir.VectorType(FLOAT, LANES))

    return signature(FLOATS, image, rows, columns, types.int64), emit


@lanes.form_of(primitives.read_value)
def _read_value(image, row, column):
    return _read_channel(image, row, column, 0)


@lanes.form_of(primitives.read_colour)
def _read_colour(image, row, column):
    return Colour(
        _read_channel(image, row, column, 0),
        _read_channel(image, row, column, 1),
        _read_channel(image, row, column, 2),
    )


@cpu_kernel
def _add_to_rows(sources, aims, sketch, colouring, picture, disparity, non_finite, top, left):
    """Of the first view."""
    aim = Aims(aim_of(aims, 0, 0), aim_of(aims, 0, 1), aim_of(aims, 0, 2), aim_of(aims, 0, 3))
    last_column = left + picture.shape[2] - 1
    for row in range(picture.shape[1]):
        y = to_float(lanes.lane_numbers() * 0 + (top + row))
        for column in range(0, picture.shape[2], LANES):
            x = to_float(minimum(lanes.lane_numbers() + (left + column), last_column))
            spot = detailed_pixel(sources, aim, sketch, y, x)
            first, second, third = spot.colour
            pixel = Blend(1.0, first, second, third, spot.disparity)
            write_pixels(pixel, colouring, picture, disparity, non_finite, 0, row, column)
