"""What every job checks in the views that it has read."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import normalised, to_unit
from lfrt.core.crops import Stored, cameras_of, luma_of
from lfrt.core.errors import Error
from lfrt.core.orientation import ORIENTATIONS, Orientation, measure

BLACK = 0.05  # of the brightest camera's mean level
LEAST_LEVEL = 0.005  # a frame that is dark all over is not a fault
LEAST_CONTRAST = 0.01  # of a frame that can show parallax
MOST_GAIN = 16
CORNER_NAMES = ("top left", "top right", "bottom left", "bottom right")


def check_orientation(named: str) -> None:
    if named not in ("auto", *ORIENTATIONS):
        raise Error(
            f"There is no orientation {named!r}. Choose from auto, {', '.join(ORIENTATIONS)}."
        )


def corners_of(views: NDArray[Any]) -> NDArray[Any]:
    return views[np.ix_([0, -1], [0, -1])]


def exposed_luma(views: NDArray[Any]) -> NDArray[np.float32]:
    """With the brightest pixel near white, so that no measurement depends on depth or exposure."""
    luma = luma_of(normalised(views))
    black = np.float32(16 / 255 if views.ndim == 5 else 0)
    return (luma - black) / max(luma.max() - black, np.float32(1 / MOST_GAIN))


def orientation_of(views: NDArray[Any], source: object, named: str = "auto") -> Orientation:
    """The one that is named, or else the one that the parallax shows."""
    refuse_black(views, source)
    return orientation_over([views], source, named)


def orientation_over(frames: Iterable[NDArray[Any]], source: object, named: str) -> Orientation:
    """From several frames of one rig. Black and flat ones have no vote."""
    check_orientation(named)
    if named != "auto":
        return ORIENTATIONS[named]
    lumas = (exposed_luma(corners_of(views)) for views in frames)
    votes = Counter(measure(luma) for luma in lumas if luma.std((2, 3)).min() > LEAST_CONTRAST)
    clear = (
        n for n, count in votes.most_common() if n != "as-stored" and 3 * count >= votes.total()
    )
    return announced(next(clear, "as-stored"), source)


def announced(name: str, source: object) -> Orientation:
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


def read_cameras(stored: Stored, views_in: int, views_out: int) -> NDArray[Any]:
    """A model's input, in order and with a white that its type gives."""
    return in_order(normalised(cameras_of(stored, views_in, views_out)), stored.path)


def black_cameras(levels: NDArray[Any]) -> NDArray[np.bool_]:
    """From each camera's mean level, where white is 1."""
    return np.asarray((levels < BLACK * levels.max()) & (levels.max() > LEAST_LEVEL))


def refuse_black(views: NDArray[Any], source: object) -> None:
    levels = to_unit(normalised(corners_of(views[:, :, ::2, ::2]))).reshape(4, -1).mean(1)
    if black := [n for n, dark in zip(CORNER_NAMES, black_cameras(levels), strict=True) if dark]:
        raise Error(
            f"In {source}, the {' and '.join(black)} corner view is black. Check that camera, or "
            "for a plenoptic capture keep only the views nearer the centre."
        )
