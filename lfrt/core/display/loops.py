"""The way that a loop takes through the views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.display.parallax import parallax_of
from lfrt.core.display.views import Picture, held_still, offsets_in

STEPS = 24
DECIMALS = 4  # so that the way back along a row repeats the way there


def circuit(shape: Sequence[int], takes_any_place: bool) -> list[tuple[float, float]]:
    """Around a grid, and so back and forth along a row."""
    turn = np.linspace(0, 2 * np.pi, STEPS, endpoint=False)
    places = (np.array(shape[:2]) - 1) / 2 * (1 + np.stack([np.sin(turn), np.cos(turn)], 1))
    return [(u, v) for u, v in places.round(DECIMALS if takes_any_place else 0).tolist()]


def tour(views: NDArray[Any], focus: float | None = None) -> list[Picture]:
    places = circuit(views.shape, takes_any_place=False)
    focus = parallax_of(views).middle if focus is None else focus
    chosen = [views[int(u), int(v)] for u, v in places]
    return held_still(chosen, offsets_in(views.shape, places), focus)
