"""Which views a call wants, as the scatter kernel and a network that takes positions need them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.layouts import captured_indices
from lfrt.core.orientation import Orientation, Position
from lfrt.kernels.pixels import SLOT
from lfrt.model import Description


@dataclass(frozen=True)
class Selection:
    shape: tuple[int, ...]  # the result's leading axes
    positions: NDArray[np.float32]  # of the views that the network makes
    slots: NDArray[Any]  # one for each view of the result


def select_views(
    description: Description,
    select: Any,
    *,
    raw: bool,
    every: bool,
    orientation: Orientation | None = None,
) -> Selection:
    """`raw` takes captured views from the network too; `every` has it make them regardless."""
    if select is None:
        return _selection(description, None, raw, every, orientation)
    try:
        wanted = tuple((float(u), float(v)) for u, v in select)
    except (TypeError, ValueError) as error:
        raise Error("`select` is a list of (row, column) pairs, as in [(3, 3), (3, 4)].") from error
    return _selection(description, wanted, raw, every, orientation)


@lru_cache(maxsize=64)
def _selection(
    description: Description,
    wanted: tuple[Position, ...] | None,
    raw: bool,
    every: bool,
    orientation: Orientation | None,
) -> Selection:
    side = description.views_out
    grid = [(float(u), float(v)) for u, v in np.ndindex(side, side)]
    shape = (side, side) if wanted is None else (len(wanted),)
    positions = grid if wanted is None else _checked(description, wanted)
    positions = [orientation.position(p, side) for p in positions] if orientation else positions
    slots = np.zeros(len(positions), SLOT)
    made: dict[Position, int] = (
        {} if description.takes_positions else {p: i for i, p in enumerate(grid)}
    )
    latest = 0
    for index, position in enumerate(positions):
        cameras, weights = _neighbours(description, position)
        captured = weights.max() == 1 and description.scale == 1 and description.views_in < side
        copied = captured and not raw and not description.makes_map
        source = made.setdefault(position, len(made)) if every or not copied else latest
        latest = source  # a copied view rides with its neighbour, so that slots stay in runs
        slots[index] = weights, cameras, source, cameras[weights.argmax()] if copied else -1
    return Selection(shape, np.array(list(made) or positions[:1], np.float32), slots)


def _checked(description: Description, wanted: tuple[Position, ...]) -> list[Position]:
    last = description.views_out - 1
    if not wanted:
        raise Error("The selection is empty. Name at least one view, or select nothing for all.")
    for u, v in wanted:
        if not (0 <= u <= last and 0 <= v <= last):
            raise Error(
                f"View ({u:g}, {v:g}) is off the grid. Rows and columns run from 0 to {last}."
            )
        if not description.takes_positions and (u % 1 or v % 1):
            raise Error(
                f"This model makes only the views of its grid, and ({u:g}, {v:g}) lies between "
                "them. Select whole numbers, or use the default model."
            )
    if len(set(wanted)) > description.views_out**2:
        raise Error(f"A call makes at most {description.views_out**2} views. Split the selection.")
    return list(wanted)


def _neighbours(description: Description, position: Position) -> tuple[NDArray[Any], NDArray[Any]]:
    """The four cameras around a position, and their bilinear weights."""
    count, side = description.views_in, description.views_out
    # With no more views out than in, the views out lie at the centre of the grid.
    cameras = (
        captured_indices(count, side) if side > count else np.arange(count) - (count - side) / 2
    )
    place = np.interp(position, cameras, range(count))
    rows, columns = np.minimum(place.astype(int)[:, None] + (0, 1), count - 1)
    down, right = place % 1
    weights = np.outer((1 - down, down), (1 - right, right))
    return (rows[:, None] * count + columns).ravel(), weights.ravel()
