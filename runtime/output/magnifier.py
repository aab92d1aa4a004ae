"""A large frame's views: each is sketched from the shrunk cameras, and then given their detail."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lfrt.core.arrays import Array
from lfrt.kernels.pixels import Frame
from lfrt.kernels.view_jobs import SKETCHED_VIEWS, Detailing, Drawing, Renderer
from lfrt.runtime.request import Request
from lfrt.runtime.tiling.box import Box

LARGEST_PIECE = (256, 2048)  # rows and columns of the full frame that are made at a time
# Its sketch is at most half of that, with a pixel all round and one for rounding.
SKETCH_PIXELS = math.prod(side // 2 + 3 for side in LARGEST_PIECE)
SKETCH_BYTES = SKETCHED_VIEWS * SKETCH_PIXELS * 4 * 4  # three channels and a disparity, as floats
CAMERAS = 4


@dataclass
class Magnifier:
    renderer: Renderer
    add_detail: Callable[[Detailing], None]
    unit: Array
    unit_size: Sequence[int]
    allocate: Callable[..., Array]
    _scratch: dict[tuple[str, np.dtype[Any]], Array] = field(default_factory=dict)

    def _sketches(self, name: str, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
        if (name, dtype) not in self._scratch:
            channels = 3 if name == "picture" else 1
            values = SKETCHED_VIEWS * SKETCH_PIXELS * channels
            self._scratch[name, dtype] = self.allocate([values], dtype)
        return self._scratch[name, dtype][: math.prod(shape)].reshape(*shape)

    def draw(self, drawing: Drawing, frame: Frame, request: Request, piece: Box) -> None:
        """`frame` has the full cameras, from the piece's first pixel on."""
        box = piece.reduced(request.zoom).widened(1).clipped(*request.size)
        corner = box.rows.start, box.columns.start
        repeats = CAMERAS // len(request.cameras)  # a pair's second two count for nothing
        for first in range(0, len(drawing.aims), SKETCHED_VIEWS):
            views = slice(first, first + SKETCHED_VIEWS)
            aims = drawing.aims[views]
            picture = drawing.picture[views]
            shape = len(aims), *box.size
            sketch = self._sketches("picture", (*shape, picture.shape[3]), picture.dtype)
            sketch_disparity = self._sketches("disparity", (*shape, 1), np.dtype(np.float32))
            sketching = Drawing(aims, sketch, sketch_disparity, drawing.non_finite, 1.0)
            self.renderer.draw(sketching, frame, *corner)

            detailed = Drawing(
                np.pad(aims, ((0, 0), (0, CAMERAS - aims.shape[1]), (0, 0))),
                picture,
                None if drawing.disparity is None else drawing.disparity[views],
                drawing.non_finite,
                drawing.disparity_scale * request.zoom,
            )
            job = Detailing(
                detailed,
                frame._replace(cameras=[*frame.cameras] * repeats),
                request.cameras * repeats,
                request.zoom,
                sketch,
                sketch_disparity,
                corner,
                self.unit,
                self.unit_size,
            )
            self.add_detail(job)
