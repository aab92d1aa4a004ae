"""Which way a grid of views runs.

A network expects a point to move along the image's rows as the view column changes, and by the
same amount down the image as the view row changes. Reversing both view axes only negates
disparity, so four cases of a grid can be told apart, and twelve orders of four cameras.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.grid import GridShape, shape_text

Position = tuple[float, float]


class Orientation(NamedTuple):
    """What brings stored views into order: the swap first, then the reversals."""

    swap: bool
    reverse_rows: bool
    reverse_columns: bool
    finding: str
    # For four cameras that were not stored as a grid at all: which are its top left, top right,
    # bottom left and bottom right. Their results come in the grid's order.
    shuffled: tuple[int, ...] | None = None

    def cameras(self, shape: GridShape) -> list[int]:
        """The stored index of each camera of the grid, row by row."""
        if (self.shuffled and shape != (2, 2)) or (self.swap and shape[0] != shape[1]):
            raise Error(f"That orientation is not one of {shape_text(shape)} cameras.")
        numbers = np.arange(shape[0] * shape[1]).reshape(shape)
        return list(self.shuffled or self.apply(numbers).ravel().tolist())

    def steps(self, aspect: float = 1, shape: GridShape = (2, 2)) -> NDArray[np.float32]:
        """(cameras, 2): each stored one's x and y, from 0 to 1 across the grid."""
        places = np.array(list(np.ndindex(shape)))[:, ::-1] * (1, aspect) / (max(shape) - 1)
        steps = np.zeros(places.shape, np.float32)
        steps[self.cameras(shape)] = places
        return steps

    def apply(self, views: NDArray[Any]) -> NDArray[Any]:
        """From a result's stored order to the grid's."""
        return self._reversed(views.swapaxes(0, 1) if self.swap else views)

    def undo(self, views: NDArray[Any]) -> NDArray[Any]:
        return self._reversed(views).swapaxes(0, 1) if self.swap else self._reversed(views)

    def arranged(self, cameras: NDArray[Any]) -> NDArray[Any]:
        """Stored views in the grid's order."""
        if self.shuffled is None:
            return self.apply(cameras)
        listed = cameras.reshape(-1, *cameras.shape[2:])
        return listed[self.cameras(cameras.shape[:2])].reshape(cameras.shape)

    def position(self, stored: Position, shape: GridShape) -> Position:
        return self._reversed_position(stored[::-1] if self.swap else stored, shape)

    def stored_position(self, position: Position, shape: GridShape) -> Position:
        u, v = self._reversed_position(position, shape)
        return (v, u) if self.swap else (u, v)

    def _reversed_position(self, position: Position, shape: GridShape) -> Position:
        u, v = position
        row = shape[0] - 1 - u if self.reverse_rows else u
        column = shape[1] - 1 - v if self.reverse_columns else v
        return row, column

    def _reversed(self, views: NDArray[Any]) -> NDArray[Any]:
        return views[:: -1 if self.reverse_rows else 1, :: -1 if self.reverse_columns else 1]


AS_STORED = "as-stored"
ORIENTATIONS = {
    AS_STORED: Orientation(False, False, False, ""),
    "reverse-rows": Orientation(False, True, False, "one view axis is reversed"),
    "swap": Orientation(True, False, False, "the view axes are swapped"),
    "swap-reverse-rows": Orientation(
        True, True, False, "the view axes are swapped, and one is reversed"
    ),
    "reverse-columns": Orientation(False, False, True, "one view axis is reversed"),
}
OF_A_GRID = tuple(ORIENTATIONS)[:4]  # those that parallax tells apart
NAMED = tuple(ORIENTATIONS)

# In a grid of any orientation, the first and the last camera stand diagonally apart.
for _order in itertools.permutations(range(4)):
    if _order.index(0) + _order.index(3) != 3:
        ORIENTATIONS[f"order-{''.join(map(str, _order))}"] = Orientation(
            False, False, False, "the cameras are not in row-major order", _order
        )
OF_FOUR_CAMERAS = OF_A_GRID + tuple(
    name for name, each in ORIENTATIONS.items() if each.shuffled and 0 in each.shuffled[:2]
)


def orientations_of(shape: GridShape) -> tuple[str, ...]:
    """Those that parallax tells apart, which needs two baselines of one length."""
    if shape == (2, 2):
        return OF_FOUR_CAMERAS
    return OF_A_GRID if shape[0] == shape[1] > 1 else (AS_STORED,)


def orientation_named(name: object) -> Orientation:
    if name not in ORIENTATIONS:
        raise Error(
            f"There is no orientation {name!r}. Choose from {', '.join(NAMED)}, or for four "
            "cameras in a circle order-0132 and the like."
        )
    return ORIENTATIONS[str(name)]
