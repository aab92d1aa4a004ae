"""From a stored input to its model, its cameras, and what is known of those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.capture import Capture, examined
from lfrt.core import terminal
from lfrt.core.crops import Stored, cameras_of
from lfrt.core.display.views import Size, shrunk
from lfrt.core.fitting import InOneRowError
from lfrt.core.grid import Grid, GridShape
from lfrt.core.intake import refuse_black
from lfrt.model import Description
from lfrt.runtime.bundle.folder import DEFAULT_MODEL, ROW_MODEL
from lfrt.runtime.chain import joined
from lfrt.runtime.loading import open_bundles

Models = tuple[str | Path, ...]


@dataclass(frozen=True)
class ModelChoice:
    named: Models = ()  # a chain. Without any, the input decides.

    def for_grid(self, stored: GridShape) -> Models:
        return self.named or ((ROW_MODEL if stored[0] == 1 else DEFAULT_MODEL),)

    @property
    def possible(self) -> Models:
        return self.named or (DEFAULT_MODEL, ROW_MODEL)

    def description(self, stored: GridShape) -> Description:
        manifests = (bundle.manifest for bundle in open_bundles(self.for_grid(stored)))
        return reduce(joined, manifests).description.on(stored)

    def row_order(self, error: InOneRowError, source: object) -> Sequence[int]:
        """For four cameras that turn out to be a row, if the model takes that."""
        row = 1, len(error.order)
        if not self.description(row).spans(row):
            raise error
        terminal.aside.print(f"The cameras of {source} lie in one row.")
        return error.order


class Scene(NamedTuple):
    stored: Stored
    description: Description
    cameras: NDArray[Any]
    capture: Capture
    size: Size  # of a stored camera


def scene_of(
    stored: Stored,
    choice: ModelChoice,
    source: object,
    bits: int | None,
    rig: str,
    order: str,
    shrink_for: Callable[[Description, Size], float],
) -> Scene:
    """`rig` and `order` are the options. `shrink_for` gives the factor for the cameras."""
    description = choice.description(stored.grid)
    is_sparse = description.spans(stored.grid)
    cameras = cameras_of(
        stored, Grid.of(stored.grid, stored.grid) if is_sparse else description.grid
    )
    encoding = stored.encoding(cameras, bits)
    refuse_black(cameras, encoding, source)
    size = cameras.shape[2], cameras.shape[3]
    shrink = shrink_for(description, size)
    if shrink < 1:
        cameras = np.array([[shrunk(view, shrink) for view in row] for row in cameras])
    is_rig = is_sparse or (stored.grid == (2, 2) and not description.each_view)
    try:
        capture = examined([cameras], encoding, source, rig, order, is_rig=is_rig, shrink=shrink)
    except InOneRowError as error:
        row = stored.as_row(choice.row_order(error, source))
        return scene_of(row, choice, source, bits, rig, order, shrink_for)
    return Scene(stored, description, cameras, capture, size)
