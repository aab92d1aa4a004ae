"""`pair_views.py` on a GPU. The dtype here mirrors the struct of `cuda/pair.cu`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lfrt.core.view_weights import BACK_REACH, NOTHING, WIDEST_HOLE
from lfrt.kernels.launcher import Launch, Launcher, blocks_for, pixel_type, struct
from lfrt.kernels.pixels import Frame
from lfrt.kernels.view_jobs import CARRIED_VIEWS, Drawing
from lfrt.kernels.views_gpu import GpuRenderer, draw_struct

PAIR = struct(
    draw=draw_struct(CARRIED_VIEWS),
    landed="u8",
    fronts="u8",
    nothing="f4",
    back_reach="i4",
    widest_hole="i4",
)
# The bits of `NOTHING`, as `in_order` leaves them.
EMPTY = float((np.float32(NOTHING).view(np.int32) ^ np.int32(0x7FFFFFFF)).view(np.float32))


class GpuPairRenderer(GpuRenderer):
    cameras = 2

    def __init__(self, size: tuple[int, int], allocate: Callable[..., Any], ops: Launcher) -> None:
        super().__init__(size, allocate, ops)
        self._landed, self._fronts = (allocate([CARRIED_VIEWS, 2, *size]) for _ in range(2))

    def draw(self, drawing: Drawing, frame: Frame, top: int, left: int) -> None:
        count, rows, columns, _ = drawing.picture.shape
        width = self._size[1]
        blend = f"draw_pair<{pixel_type(drawing.picture.dtype)}, {CARRIED_VIEWS}>"
        for first in range(0, count, CARRIED_VIEWS):
            views = min(CARRIED_VIEWS, count - first)
            arguments = np.zeros((), PAIR)
            written = self.fill_arguments(arguments["draw"], drawing, frame, (top, left), first)
            arguments["landed"] = self._landed.pointer
            arguments["fronts"] = self._fronts.pointer
            arguments["nothing"] = NOTHING
            arguments["back_reach"] = BACK_REACH
            arguments["widest_hole"] = WIDEST_HOLE
            heights = 4 * views * 2 * rows * width
            self._ops.fill(self._landed.reshape(-1)[: heights // 4], EMPTY)
            for kernel, grid, moved in (
                (
                    f"carry_heights<{CARRIED_VIEWS}>",
                    (blocks_for(width), rows, 2 * views),
                    2 * heights,
                ),
                (f"fill_holes<{CARRIED_VIEWS}>", (blocks_for(width), rows, views), 2 * heights),
                (blend, (blocks_for(columns), rows, views), heights + written),
            ):
                self._ops.submit(Launch("pair.cu", kernel, grid, arguments, moved))
