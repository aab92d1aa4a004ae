"""`detail.py` on a GPU. Each dtype here mirrors a struct of `cuda/detail.cu`."""

from typing import Any

import numpy as np

from lfrt.core.arrays import Array, address_of
from lfrt.kernels.launcher import (
    CAMERA,
    STRIDED,
    Launch,
    Launcher,
    blocks_for,
    frame_fields,
    frame_struct,
    pixel_type,
    strided,
    struct,
)
from lfrt.kernels.primitives import axis_of
from lfrt.kernels.view_jobs import SKETCHED_VIEWS, Detailing
from lfrt.kernels.views_gpu import CAMERAS

IMAGE = struct(pixels=CAMERA, axes=("f4", (2, 2)))
DETAIL = struct(
    frame=frame_struct(CAMERAS),
    cameras=(IMAGE, (2, CAMERAS)),
    sketches=(IMAGE, 2),
    sketch_steps=("i8", 2),
    picture=STRIDED,
    disparity=STRIDED,
    unit="u8",
    unit_axes=("f4", (2, 2)),
    box=("u4", 3),
    numbers=("f4", 4),
    aims=("f4", (SKETCHED_VIEWS, CAMERAS, 4)),
)


def _image_fields(image: Array) -> tuple[Any, ...]:
    height, width, channels = image.shape
    strides = *image.strides[:2], image.strides[2] if channels > 1 else 0
    return (address_of(image), strides), (axis_of(height), axis_of(width))


def add_detail(ops: Launcher, job: Detailing) -> None:
    drawing = job.drawing
    views, rows, columns, _ = drawing.picture.shape
    sketches = job.sketch, job.sketch_disparity
    arguments = np.zeros((), DETAIL)
    arguments["frame"] = frame_fields(job.frame)
    arguments["cameras"] = [
        list(map(_image_fields, cameras)) for cameras in (job.frame.cameras, job.shrunk)
    ]
    arguments["sketches"] = [_image_fields(each[0]) for each in sketches]
    arguments["sketch_steps"] = [each.strides[0] for each in sketches]
    arguments["picture"] = strided(drawing.picture)
    if drawing.disparity is not None:
        arguments["disparity"] = strided(drawing.disparity)
    arguments["unit"] = address_of(job.unit)
    arguments["unit_axes"] = list(map(axis_of, job.unit_size))
    arguments["box"] = job.frame.top, job.frame.left, columns
    arguments["numbers"] = *job.sketch_corner, job.zoom, drawing.disparity_scale
    arguments["aims"][:views] = drawing.aims
    kernel = f"add_detail<{pixel_type(drawing.picture.dtype)}, {SKETCHED_VIEWS}>"
    moved = drawing.picture.nbytes + CAMERAS * drawing.picture[0].nbytes + job.sketch.nbytes
    ops.submit(Launch("detail.cu", kernel, (blocks_for(columns), rows, views), arguments, moved))
