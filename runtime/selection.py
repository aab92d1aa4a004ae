"""Which views a call wants, as the scatter kernel and a network that takes positions need them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.grid import GridShape, as_shape, shape_text
from lfrt.core.limits import MAX_SELECTED
from lfrt.core.orientation import Orientation, Position
from lfrt.kernels.pixels import SLOT
from lfrt.model import Description

Select = Sequence[Sequence[float]] | None  # (row, column) pairs


DECIMALS = 5  # of a place among the cameras, so that a view which stands at one is a copy of it


class Arrangement(NamedTuple):
    """Where the result's views stand, if not as the model's own grid has them."""

    cameras: GridShape | None = None
    views: GridShape | None = None  # evenly spaced from the first camera to the last
    span: float = 1  # that stretch, widened or narrowed about its middle


OWN_GRID = Arrangement()


@dataclass(frozen=True)
class Selection:
    shape: tuple[int, ...]  # the result's leading axes
    positions: NDArray[np.float32]  # of the views that the network makes
    slots: NDArray[Any]  # one for each view of the result
    step: float = 1  # between two columns of the result, in those of the model's own grid
    cells: tuple["Cell", ...] = ()  # if there are more cameras than the model takes


class Cell(NamedTuple):
    """Neighbouring cameras, and the views that are made from them."""

    cameras: list[int]
    views: NDArray[Any]  # their numbers in the result
    selection: Selection


def select_views(
    description: Description,
    select: Select,
    *,
    raw: bool,
    every: bool,
    orientation: Orientation | None = None,
    arrangement: Arrangement = OWN_GRID,
) -> Selection:
    """`raw` takes captured views from the network too; `every` has it make them regardless."""
    try:
        wanted = None if select is None else tuple((float(u), float(v)) for u, v in select)
    except (TypeError, ValueError) as error:
        raise Error("`select` is a list of (row, column) pairs, as in [(3, 3), (3, 4)].") from error
    arrangement = _checked_arrangement(description, arrangement)
    return _selection(description, wanted, raw, every, orientation, arrangement)


def _checked_arrangement(description: Description, given: Arrangement) -> Arrangement:
    cameras, views, span = given
    if not (isinstance(span, Real) and 0 < float(span) < math.inf):
        raise Error(f"`span` is a positive number, such as 1.5, and not {span!r}.")
    views = None if views is None else as_shape(views, MAX_SELECTED)
    if views in (None, description.grid.result) and span == 1 and cameras is None:
        return OWN_GRID
    if not (description.takes_positions and description.grid.adds_views):
        raise Error(
            f"This model makes only its own {shape_text(description.grid.result)} views. Leave "
            "`views` and `span` out, or use the default model."
        )
    cameras = cameras or description.grid.cameras
    views = views or description.grid.result
    if any(count == 1 < made for count, made in zip(cameras, views, strict=True)):
        raise Error(f"One row of cameras makes one row of views, as in 1x{views[1]}.")
    widest = 1 + 2 * description.beyond / (max(cameras) - 1)
    if span > widest:
        raise Error(f"With these cameras, this model's `span` is at most {widest:.3g}.")
    return Arrangement(cameras, views, float(span))


@lru_cache(maxsize=64)
def _selection(
    description: Description,
    wanted: tuple[Position, ...] | None,
    raw: bool,
    every: bool,
    orientation: Orientation | None,
    arrangement: Arrangement,
) -> Selection:
    result = arrangement.views or description.grid.result
    shape = result if wanted is None else (len(wanted),)
    positions = _all_of(result) if wanted is None else _checked(description, result, wanted)
    if len(set(positions)) > MAX_SELECTED:
        raise Error(f"A call makes at most {MAX_SELECTED} views. Split the selection.")
    if orientation:
        positions = [orientation.position(position, result) for position in positions]
    of_one_cell = partial(_of_one_cell, description, raw=raw, every=every)
    if arrangement.cameras is None:
        return of_one_cell(shape, positions)

    gaps = np.subtract(arrangement.cameras, 1)
    steps = np.subtract(result, 1)
    spacing = arrangement.span * gaps / np.maximum(steps, 1)
    places = np.round(gaps / 2 + (np.array(positions) - steps / 2) * spacing, DECIMALS)
    corners = np.floor(places).clip(0, np.maximum(gaps - 1, 0)).astype(int)
    own_steps = np.subtract(description.grid.result, 1)
    within = (places - corners) * own_steps
    step = float((spacing * own_steps)[1 if steps[1] or not steps[0] else 0])
    numbers = np.arange(math.prod(arrangement.cameras)).reshape(arrangement.cameras)
    cells = []
    for top, left in np.unique(corners, axis=0):
        views = np.flatnonzero((corners == (top, left)).all(1))
        own = of_one_cell((len(views),), list(map(tuple, within[views].tolist())))
        cameras = numbers[top : top + 2, left : left + 2].ravel().tolist()
        cells.append(Cell(cameras, views, replace(own, step=step)))
    if arrangement.cameras == description.grid.cameras:
        return replace(cells[0].selection, shape=shape)
    return Selection(shape, within, np.zeros(len(positions), SLOT), step, tuple(cells))


def _all_of(shape: GridShape) -> list[Position]:
    return [(float(u), float(v)) for u, v in np.ndindex(shape)]


def _of_one_cell(
    description: Description,
    shape: tuple[int, ...],
    positions: list[Position],
    raw: bool,
    every: bool,
) -> Selection:
    grid = description.grid
    keeps_cameras = grid.adds_views and description.scale == 1 and not description.makes_map
    slots = np.zeros(len(positions), SLOT)
    sources: dict[Position, int] = (
        {} if description.takes_positions else {p: i for i, p in enumerate(_all_of(grid.result))}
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


def _checked(
    description: Description, result: GridShape, wanted: tuple[Position, ...]
) -> list[Position]:
    rows, columns = result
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
    return list(wanted)
