"""Which way a grid of views runs, measured from its parallax.

A network expects a point to move along the image's rows as the view column changes, and by the
same amount down the image as the view row changes. Reversing both view axes only negates
disparity, so four cases can be told apart.
"""

import itertools
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

WORKING_SIDE = 512
LARGEST_SHIFT = 20  # between corners, at that size
WINDOW = 11
CLEARLY_BETTER = 0.75
NOISE = 0.001
LEAST_VOTES = 0.02  # of the frame
MAJORITY = 5


class Orientation(NamedTuple):
    """What brings stored views into order: the swap first, then the reversals."""

    swap: bool
    reverse_rows: bool
    reverse_columns: bool
    finding: str

    def apply(self, views: NDArray[Any]) -> NDArray[Any]:
        return self._reversed(views.swapaxes(0, 1) if self.swap else views)

    def undo(self, views: NDArray[Any]) -> NDArray[Any]:
        return self._reversed(views).swapaxes(0, 1) if self.swap else self._reversed(views)

    def position(self, stored: tuple[float, float], side: int) -> tuple[float, float]:
        u, v = stored[::-1] if self.swap else stored
        return side - 1 - u if self.reverse_rows else u, side - 1 - v if self.reverse_columns else v

    def _reversed(self, views: NDArray[Any]) -> NDArray[Any]:
        return views[:: -1 if self.reverse_rows else 1, :: -1 if self.reverse_columns else 1]


ORIENTATIONS = {
    "as-stored": Orientation(False, False, False, ""),
    "reverse-rows": Orientation(False, True, False, "one view axis is reversed"),
    "swap": Orientation(True, False, False, "the view axes are swapped"),
    "swap-reverse-rows": Orientation(
        True, True, False, "the view axes are swapped, and one is reversed"
    ),
    "reverse-columns": Orientation(False, False, True, "one view axis is reversed"),
}
DISTINCT = tuple(ORIENTATIONS)[:4]


def measure(corners: NDArray[Any]) -> str:
    """For luma (2, 2, H, W). Without clear evidence, the answer is "as-stored"."""
    shrink = min(1, WORKING_SIDE / max(corners.shape[2:]))
    size = [max(1, round(side * shrink)) for side in corners.shape[:1:-1]]
    small = np.array(
        [
            [_detail(cv2.resize(view, size, interpolation=cv2.INTER_AREA)) for view in row]
            for row in corners
        ]
    )
    costs = {name: _best_match(ORIENTATIONS[name].apply(small)) for name in DISTINCT}

    def votes(name: str, against: str) -> float:
        return float(np.mean(costs[name] + NOISE < CLEARLY_BETTER * costs[against]))

    stored, best = DISTINCT[0], min(costs, key=lambda name: costs[name].mean())
    return (
        best if votes(best, stored) > max(LEAST_VOTES, MAJORITY * votes(stored, best)) else stored
    )


def _detail(view: NDArray[Any]) -> NDArray[Any]:
    """Without pixel noise, and without the shading that differs between cameras."""
    return np.asarray(cv2.GaussianBlur(view, (0, 0), 0.7) - cv2.blur(view, (15, 15)))


def _best_match(corners: NDArray[Any]) -> NDArray[Any]:
    """For each neighbourhood, how much the corners differ at the shift that suits it best."""
    (height, width), room = corners.shape[2:], LARGEST_SHIFT
    padded = np.pad(corners, [(0, 0), (0, 0), (room, room), (room, room)])
    costs = []
    for shift in range(-room, room + 1):
        starts = room - shift // 2, room - shift // 2 + shift
        a, b, c, d = (
            padded[u, v, starts[u] : starts[u] + height : 2, starts[v] : starts[v] + width : 2]
            for u, v in itertools.product((0, 1), repeat=2)
        )
        costs.append(cv2.blur(abs(a - b) + abs(c - d) + abs(a - c) + abs(b - d), (WINDOW, WINDOW)))
    return np.asarray(np.min(costs, 0) / 4)
