"""A stored grid's orientation, as it is named or as its parallax shows."""

import logging
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from lfrt.core.crops import Stored, cameras_of
from lfrt.core.encoding import Encoding
from lfrt.core.fitting import best_order, corner_lumas
from lfrt.core.intake import refuse_black
from lfrt.core.orientation import OF_A_GRID, OF_FOUR_CAMERAS, ORIENTATIONS, orientation_named

AUTO = "auto"


def measured_order(frames: Sequence[NDArray[Any]], encoding: Encoding) -> str:
    names = OF_FOUR_CAMERAS if frames[0].shape[:2] == (2, 2) else OF_A_GRID
    return best_order(corner_lumas(frames, encoding), names)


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


def read_cameras(stored: Stored, views_in: int, views_out: int) -> NDArray[Any]:
    """A model's input, `in_order`."""
    return in_order(cameras_of(stored, views_in, views_out), stored)
