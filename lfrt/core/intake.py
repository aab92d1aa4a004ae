"""What every job checks in the views that it has read."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import to_unit
from lfrt.core.crops import luma_of
from lfrt.core.errors import Error
from lfrt.core.orientation import ORIENTATIONS, Orientation, measure

BLACK = 0.05  # of the brightest corner's mean level
LEAST_LEVEL = 0.02  # a frame that is dark all over is not a fault


def check_orientation(named: str) -> None:
    if named not in ("auto", *ORIENTATIONS):
        raise Error(
            f"There is no orientation {named!r}. Choose from auto, {', '.join(ORIENTATIONS)}."
        )


def orientation_of(views: NDArray[Any], source: object, named: str = "auto") -> Orientation:
    """The one that is named, or else the one that the parallax shows."""
    check_orientation(named)
    corners = views[np.ix_([0, -1], [0, -1])]
    _refuse_black(corners, source)
    if named != "auto":
        return ORIENTATIONS[named]
    name = measure(luma_of(corners))
    if finding := ORIENTATIONS[name].finding:
        logging.getLogger("lfrt").warning(
            "In %s, %s. lfrt works in the order %s, and keeps yours in what it writes; "
            "--orientation overrides that.",
            source,
            finding,
            name,
        )
    return ORIENTATIONS[name]


def in_order(views: NDArray[Any], source: object, named: str = "auto") -> NDArray[Any]:
    return orientation_of(views, source, named).apply(views)


def _refuse_black(corners: NDArray[Any], source: object) -> None:
    levels = to_unit(corners[:, :, ::2, ::2]).reshape(4, -1).mean(1)
    names = ("top left", "top right", "bottom left", "bottom right")
    black = [
        name for name, level in zip(names, levels, strict=True) if level < BLACK * levels.max()
    ]
    if black and levels.max() > LEAST_LEVEL:
        raise Error(
            f"In {source}, the {' and '.join(black)} corner view is black. Check that camera, or "
            "for a plenoptic capture keep only the views nearer the centre."
        )
