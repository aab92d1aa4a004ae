"""What every job checks in the views that it has read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.crops import luma_of
from lfrt.core.encoding import Encoding, bright_level
from lfrt.core.errors import Error

BLACK = 0.05  # of the brightest camera's mean level
LEAST_LEVEL = 0.005  # a frame that is dark all over is not a fault
MOST_GAIN = 16
HEADROOM = 1.5  # above a frame's bright level
CORNER_NAMES = ("top left", "top right", "bottom left", "bottom right")


def exposed_luma(views: NDArray[Any], encoding: Encoding) -> NDArray[np.float32]:
    """With bright parts near 1, so that no measurement depends on the exposure or on a lamp."""
    black = np.float32(16 / 255 if views.ndim == 5 else 0)
    luma = luma_of(encoding.normalised(views)) - black
    return np.minimum(luma / np.float32(max(bright_level(luma), 1 / MOST_GAIN)), HEADROOM)


def black_cameras(levels: NDArray[Any]) -> NDArray[np.bool_]:
    """From each camera's mean level, where white is 1."""
    return np.asarray((levels < BLACK * levels.max()) & (levels.max() > LEAST_LEVEL))


def refuse_black(views: NDArray[Any], encoding: Encoding, source: object) -> None:
    if len(views) == 1:
        levels = np.minimum(encoding.to_unit(views[0, :, ::2, ::2]), HEADROOM)
        for camera in np.flatnonzero(black_cameras(levels.reshape(len(levels), -1).mean(1))):
            raise Error(
                f"In {source}, picture {camera + 1} of the row is black. Check that camera."
            )
        return
    corners = encoding.to_unit(views[:, :, ::2, ::2][np.ix_([0, -1], [0, -1])])
    levels = np.minimum(corners, HEADROOM).reshape(4, -1).mean(1)
    if black := [n for n, dark in zip(CORNER_NAMES, black_cameras(levels), strict=True) if dark]:
        raise Error(
            f"In {source}, the {' and '.join(black)} corner view is black. Check that camera, or "
            "for a plenoptic capture keep only the views nearer the centre."
        )
