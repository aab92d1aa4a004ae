"""How a scene or a take is turned toward a display. It is measured once, on its views."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lfrt.core.aliases import Floats
from lfrt.core.display.parallax import GUESSED, parallax, usual
from lfrt.core.display.refocusing import estimated_maps
from lfrt.core.display.views import Picture
from lfrt.core.errors import Error
from lfrt.settings import DisplayOptions


class Survey(NamedTuple):
    """One frame's views at the two ends and the middle of the central row."""

    first: Picture
    middle: Picture
    last: Picture
    columns: tuple[float, float, float]
    maps: Sequence[Floats]  # of the middle view and then of those that are shown, or none

    def disparity_at(self, x: int, y: int) -> float:
        if self.maps:
            whole = self.maps[0]
        else:
            offsets = np.array([(0, column) for column in self.columns[1:]])
            whole = estimated_maps([self.middle, self.last], offsets)[0]
        return float(np.median(whole[max(0, y - 1) : y + 2, max(0, x - 1) : x + 2]))


class Staging(NamedTuple):
    """Its disparities count the pixels that were made."""

    focus: float
    near: int
    is_guessed: bool  # which way is near
    low: float
    high: float

    @classmethod
    def of(
        cls, surveys: Sequence[Survey], wishes: DisplayOptions, shrink: float, strays: float
    ) -> "Staging":
        """The `wishes` count the pixels before lfrt shrank the input by itself. The range leaves
        out this percentage of `strays` at each end."""
        steps = surveys[0].columns[2] - surveys[0].columns[0]
        found = usual([parallax(each.first, each.last, steps) for each in surveys])
        low, high = found.low, found.high
        if maps := [each.maps[-1] for each in surveys if each.maps]:
            low, high = np.percentile(maps, (strays, 100 - strays)).tolist()
        focus = found.middle if wishes.focus is None else wishes.focus * shrink
        if pixel := wishes.pixel():
            x, y = _within(pixel, surveys[0].middle, shrink)
            focus = float(np.median([each.disparity_at(x, y) for each in surveys]))
        is_guessed = found.is_guessed and not wishes.near
        return cls(focus, wishes.near or found.near, is_guessed, low, high)

    def ends(self) -> tuple[float, float]:
        """The nearest disparity, and the farthest."""
        return (self.high, self.low) if self.near > 0 else (self.low, self.high)

    def guess(self, source: object) -> list[str]:
        remedy = f"If its depth is inside out, give --near {-self.near}."
        return [f"{GUESSED.format(source)} {remedy}"] if self.is_guessed else []


def _within(pixel: tuple[int, int], view: Picture, shrink: float) -> tuple[int, int]:
    x, y = (int(place * shrink) for place in pixel)
    height, width = view.shape[:2]
    if x >= width or y >= height:
        size = f"{round(width / shrink)}x{round(height / shrink)}"
        raise Error(f"--focus-at {pixel[0]},{pixel[1]} is outside views of {size}. Write X,Y.")
    return x, y
