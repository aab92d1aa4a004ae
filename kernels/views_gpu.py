"""`views.py` on a GPU. Each dtype here mirrors a struct of `cuda/views.cu`, field for field."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lfrt.core.arrays import address_of
from lfrt.kernels.launcher import (
    COLOUR,
    STRIDED,
    Launch,
    Launcher,
    blocks_for,
    colour_fields,
    frame_fields,
    frame_struct,
    pixel_type,
    strided,
    struct,
)
from lfrt.kernels.pixels import Frame
from lfrt.kernels.primitives import axes_of
from lfrt.kernels.view_jobs import MAP_BYTES, Drawing, ViewMaps

CAMERAS = 4
VIEWS_A_LAUNCH = 49  # their aims fill most of the 4,096 bytes that a launch can carry
BLOCK_ROWS = 8
BLOCK_COLUMNS = 32
MAP_VALUES = {"disparity": 1, "traits": 4, "chroma": 2, "seeds": 2, "luma": 4}  # for each pixel
CONSTANT_VALUES = 8
# A block's reads lie within a few pixels of a box of its own size, in each camera.
READS_PER_PIXEL = 1.5

MAPS = struct(pointers=("u8", len(MAP_VALUES) + 1), size=("u4", 2), axes=("f4", (4, 2)))
PACK = struct(frame=frame_struct(CAMERAS), maps=MAPS, planes=(STRIDED, 3), scalars=("u8", 2))


def draw_struct(views: int) -> np.dtype[Any]:
    return struct(
        maps=MAPS,
        colour=COLOUR,
        picture=STRIDED,
        disparity=STRIDED,
        non_finite="u8",
        box=("u4", 4),
        disparity_scale="f4",
        aims=("f4", (views, CAMERAS, 4)),
    )


DRAW = draw_struct(VIEWS_A_LAUNCH)


class GpuRenderer:
    cameras = CAMERAS

    def __init__(self, size: tuple[int, int], allocate: Callable[..., Any], ops: Launcher) -> None:
        self._size = size
        self._ops = ops
        arrays = [allocate([self.cameras, *size, values]) for values in MAP_VALUES.values()]
        arrays.append(allocate([CONSTANT_VALUES]))
        self._maps = ([array.pointer for array in arrays], size, axes_of(*size))

    def pack(self, view_maps: ViewMaps, frame: Frame) -> None:
        height, width = self._size
        planes = view_maps.surface, view_maps.seeds, view_maps.fine
        arguments = (
            frame_fields(frame._replace(cameras=[*frame.cameras[:1]] * CAMERAS)),  # for its scale
            self._maps,
            list(map(strided, planes)),
            (address_of(view_maps.unit), address_of(view_maps.near)),
        )
        moved = sum(array.nbytes for array in planes) + MAP_BYTES * height * width
        grid = blocks_for(width), height, self.cameras
        self._ops.submit(Launch("views.cu", "pack_maps", grid, np.array(arguments, PACK), moved))

    def fill_arguments(
        self, arguments: Any, drawing: Drawing, frame: Frame, corner: tuple[int, int], first: int
    ) -> int:
        """For as many views as they hold, from the `first` on. Returns the bytes to be written."""
        views = slice(first, first + len(arguments["aims"]))
        aims = drawing.aims[views]
        picture = drawing.picture[views]
        arguments["maps"] = self._maps
        arguments["colour"] = colour_fields(frame.colour)
        arguments["picture"] = strided(picture)
        written: int = picture.nbytes
        if drawing.disparity is not None:
            arguments["disparity"] = strided(drawing.disparity[views])
            written += drawing.disparity[views].nbytes
        arguments["non_finite"] = address_of(drawing.non_finite)
        arguments["box"] = *corner, *picture.shape[1:3]
        arguments["disparity_scale"] = drawing.disparity_scale
        arguments["aims"][: len(aims), : self.cameras] = aims
        return written

    def draw(self, drawing: Drawing, frame: Frame, top: int, left: int) -> None:
        count, rows, columns, _ = drawing.picture.shape
        kernel = f"draw_views<{pixel_type(drawing.picture.dtype)}, {VIEWS_A_LAUNCH}>"
        for first in range(0, count, VIEWS_A_LAUNCH):
            aims = drawing.aims[first : first + VIEWS_A_LAUNCH]
            arguments = np.zeros((), DRAW)
            written = self.fill_arguments(arguments, drawing, frame, (top, left), first)
            grid = len(aims), -(-columns // BLOCK_COLUMNS), -(-rows // BLOCK_ROWS)
            maps = MAP_BYTES * rows * columns
            drawn = int(np.count_nonzero(aims[:, 0, 3]))
            launch = Launch("views.cu", kernel, grid, arguments, maps + written)
            self._ops.submit(
                launch._replace(
                    l2_bytes=int(drawn * maps * READS_PER_PIXEL) + written,
                    threads=drawn * rows * columns,
                )
            )
