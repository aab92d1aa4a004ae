"""What the commands find out about a scene or a take, once, and then tell the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core import fitting, terminal, tone
from lfrt.core.encoding import Encoding
from lfrt.core.ordering import AUTO, announced, measured_order
from lfrt.core.orientation import ORIENTATIONS, Orientation
from lfrt.core.rig import Rig
from lfrt.runtime.engine import Engine

NO_RIG = "none"
# Under this difference of tone, cameras stay bit for bit. The views of one lens differ by less.
LEAST_TONE_DIFFERENCE = 0.04
SMALLEST_JUDGED = 128  # pixels: a thumbnail never has enough corners
MOSTLY = 0.5


@dataclass(frozen=True)
class Capture:
    encoding: Encoding
    rig: Rig | None
    orientation: str
    shrink: float = 1  # the factor by which the stored frames were shrunk

    @property
    def order(self) -> Orientation:
        return ORIENTATIONS[self.orientation]

    def set_on(self, engine: Engine) -> None:
        engine.bits = self.encoding.bits
        engine.rig = self.rig
        engine.orientation = self.orientation


def examined(
    frames: Sequence[NDArray[Any]],
    encoding: Encoding,
    source: object,
    rig: str,
    orientation: str,
    *,
    is_rig: bool,
    shrink: float = 1,
) -> Capture:
    """`rig` and `orientation` are the options. `is_rig` is false for the corners of a dense scene,
    which one lens or one renderer made."""
    found = None
    order = None
    if rig not in (AUTO, NO_RIG):
        found = Rig.load(rig)
        order = found.orientation
        size = frames[0].shape[2], frames[0].shape[3]
        if shrink < 1 and np.allclose(np.multiply(found.size, shrink), size, atol=1):
            found = found.resized(size)
    elif rig == AUTO and is_rig and fitting.can_be_fitted(frames[0].shape):
        found, order = _fitted(frames, encoding, source)
    if orientation == AUTO:
        orientation = announced(order or measured_order(frames, encoding), source)
    return Capture(encoding, found, orientation, shrink)


def _fitted(
    frames: Sequence[NDArray[Any]], encoding: Encoding, source: object
) -> tuple[Rig | None, str]:
    grid = frames[0].shape[0], frames[0].shape[1]
    geometry = fitting.fit_geometry(fitting.camera_lumas(frames, encoding), source, grid)
    is_in_doubt = geometry.doubt and geometry.report["matched"] < MOSTLY
    if is_in_doubt and min(frames[0].shape[2:4]) >= SMALLEST_JUDGED:
        terminal.aside.print(f"note: {source} is taken as aligned. {geometry.doubt}")
    difference = tone.measure(frames, encoding)
    if difference.size < LEAST_TONE_DIFFERENCE:
        if geometry.correction is None:
            return None, geometry.orientation
        difference = difference._replace(tone=tone.Tone.neutral(grid[0] * grid[1]))
    rig = Rig.of(frames[0], encoding, geometry, difference)
    if geometry.correction:
        finding = f"Aligning {source}. {rig}"
    else:
        finding = f"Matching the tone of {source}, whose cameras differ by {difference.size:.0%}."
    terminal.aside.print(f"{finding} --rig none leaves them as they are.")
    return rig, geometry.orientation
