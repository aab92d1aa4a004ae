"""Which views a call wants, as the scatter kernel and a network that takes positions need them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.orientation import Orientation, Position
from lfrt.kernels.pixels import SLOT
from lfrt.model import Description

Select = Sequence[Sequence[float]] | None  # (row, column) pairs


@dataclass(frozen=True)
class Selection:
    shape: tuple[int, ...]  # the result's leading axes
    positions: NDArray[np.float32]  # of the views that the network makes
    slots: NDArray[Any]  # one for each view of the result


def select_views(
    description: Description,
    select: Select,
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
    grid = description.grid
    all_views = [(float(u), float(v)) for u, v in np.ndindex(grid.result)]
    shape = grid.result if wanted is None else (len(wanted),)
    positions = all_views if wanted is None else _checked(description, wanted)
    if orientation:
        positions = [orientation.position(position, grid.result) for position in positions]
    keeps_cameras = grid.adds_views and description.scale == 1 and not description.makes_map
    slots = np.zeros(len(positions), SLOT)
    sources: dict[Position, int] = (
        {} if description.takes_positions else {p: i for i, p in enumerate(all_views)}
    )
    latest = 0
    for index, position in enumerate(positions):
        cameras, weights = grid.neighbours(position)
        is_camera = position[0] in grid.camera_rows and position[1] in grid.camera_columns
        copied = is_camera and keeps_cameras and not raw
        source = sources.setdefault(position, len(sources)) if every or not copied else latest
        latest = source  # a copied view reuses the previous source, to keep slots contiguous
        slots[index] = weights, cameras, source, cameras[weights.argmax()] if copied else -1
    return Selection(shape, np.array(list(sources) or positions[:1], np.float32), slots)


def _checked(description: Description, wanted: tuple[Position, ...]) -> list[Position]:
    rows, columns = description.grid.result
    if not wanted:
        raise Error("The selection is empty. Name at least one view, or select nothing for all.")
    for u, v in wanted:
        if not (0 <= u <= rows - 1 and 0 <= v <= columns - 1):
            raise Error(
                f"View ({u:g}, {v:g}) is off the grid. Rows run from 0 to {rows - 1}, and "
                f"columns to {columns - 1}."
            )
        if not description.takes_positions and (u % 1 or v % 1):
            raise Error(
                f"This model makes only the views of its grid, and ({u:g}, {v:g}) lies between "
                "them. Select whole numbers, or use the default model."
            )
    if len(set(wanted)) > rows * columns:
        raise Error(f"A call makes at most {rows * columns} views. Split the selection.")
    return list(wanted)
