"""A stored grid's orientation, as it is named or as its parallax shows."""

import logging
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from lfrt.core.crops import Stored, cameras_of
from lfrt.core.encoding import Encoding
from lfrt.core.fitting import best_order, corner_lumas
from lfrt.core.grid import Grid
from lfrt.core.intake import refuse_black
from lfrt.core.orientation import ORIENTATIONS, orientation_named, orientations_of

AUTO = "auto"


def measured_order(frames: Sequence[NDArray[Any]], encoding: Encoding) -> str:
    rows, columns = frames[0].shape[:2]
    return best_order(corner_lumas(frames, encoding), orientations_of((rows, columns)))


def announced(name: str, source: object) -> str:
    if finding := ORIENTATIONS[name].finding:
        kept = "" if ORIENTATIONS[name].shuffled else ", and keeps yours in what it writes"
        logging.getLogger("lfrt").warning(
            "In %s, %s. lfrt takes them as %s%s; --orientation overrides that.",
            *(source, finding, name, kept),
        )
    return name


def in_order(
    views: NDArray[Any], stored: Stored, bits: int | None = None, named: str = AUTO
) -> NDArray[Any]:
    """Views taken from `stored`, in the grid's order and with a white that their type gives."""
    encoding = stored.encoding(views, bits)
    refuse_black(views, encoding, stored.path)
    if named == AUTO:
        named = announced(measured_order([views], encoding), stored.path)
    return orientation_named(named).arranged(encoding.normalised(views))


def read_cameras(stored: Stored, grid: Grid) -> NDArray[Any]:
    """A model's input, `in_order`."""
    return in_order(cameras_of(stored, grid), stored)
