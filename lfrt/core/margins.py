"""`Margins`: the band along each edge of a picture that holds no true pixels."""

import math
from typing import NamedTuple

SLACK = 0.25  # of a pixel, which nobody can see
WIDEST = 0.35  # of a side, so that something is always left


class Margins(NamedTuple):
    top: float = 0
    bottom: float = 0
    left: float = 0
    right: float = 0

    def widened(self, down: float, across: float) -> "Margins":
        return Margins(self.top + down, self.bottom + down, self.left + across, self.right + across)

    def scaled(self, factor: float) -> "Margins":
        return Margins(*(factor * margin for margin in self))

    def inside(self, height: int, width: int) -> tuple[slice, slice]:
        top, bottom, left, right = (
            min(math.ceil(margin - SLACK), int(WIDEST * side))
            for margin, side in zip(self, (height, height, width, width), strict=True)
        )
        return slice(top, height - bottom), slice(left, width - right)
