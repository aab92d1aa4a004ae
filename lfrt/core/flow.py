"""How each pixel moves from one picture to another, by OpenCV's optical flow."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.stereo import as_bytes

MIN_SIDE = 32  # optical flow needs a few patches
WORKING_SIDE = 640


def dense_flow(first: NDArray[Any], second: NDArray[Any], finest: int) -> NDArray[np.float32]:
    """(H, W, 2) between two 8-bit pictures.

    It starts from their overall shift, which may be large.
    """
    shift = np.rint(cv2.phaseCorrelate(first.astype(np.float32), second.astype(np.float32))[0])
    shift = np.nan_to_num(shift)
    finder: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    finder.setFinestScale(finest)
    moved = np.roll(second, -shift[::-1].astype(int), (0, 1))
    return np.asarray(finder.calc(np.ascontiguousarray(first), moved, None) + shift, np.float32)


def flow_along(
    first: NDArray[Any], second: NDArray[Any], direction: NDArray[Any]
) -> NDArray[np.float32]:
    """(H, W): each pixel's x and y move, times those of `direction`. For pictures of any type."""
    height, width = first.shape[:2]
    shrink = min(1, WORKING_SIDE / max(height, width))
    size = max(MIN_SIDE, round(width * shrink)), max(MIN_SIDE, round(height * shrink))
    a, b = (cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in as_bytes(first, second, size))
    along = dense_flow(a, b, 1) @ np.float32(direction * (width, height) / size)
    return np.asarray(cv2.resize(along, (width, height)), np.float32)
