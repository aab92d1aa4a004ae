"""MATLAB's bicubic resize, by which the field makes and judges low-resolution views."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.cubic import MATLAB_SHARPNESS, cubic_weight, matlab_weight


def enlarging_taps(scale: int, sharpness: float = MATLAB_SHARPNESS) -> NDArray[Any]:
    """Five for each new pixel of a cell."""
    distances: NDArray[Any] = (np.arange(scale)[:, None] + 0.5) / scale - 0.5 - np.arange(-2, 3)
    return cubic_weight(distances, sharpness)


def shrinking_taps(scale: int) -> NDArray[Any]:
    count = 4 * scale + scale % 2
    taps = matlab_weight((np.arange(count) - (count - 1) / 2) / scale)
    return np.asarray(taps / taps.sum())


def _filtered(views: NDArray[Any], taps: NDArray[Any], axis: int) -> NDArray[np.float32]:
    from scipy.ndimage import correlate1d  # here, since the runtime imports this module

    return np.asarray(correlate1d(views, taps, axis, np.float32, "reflect"))


def shrink(views: NDArray[Any], scale: int) -> NDArray[np.float32]:
    """Float views (U, V, H, W[, C]) whose sides are multiples of `scale`. Nothing is rounded."""
    for axis in (2, 3):
        blurred = _filtered(views, shrinking_taps(scale), axis)
        views = blurred.take(range(scale // 2, views.shape[axis], scale), axis)
    return views


def enlarge(views: NDArray[Any], scale: int) -> NDArray[np.float32]:
    """Float views (U, V, H, W[, C])."""
    for axis in (2, 3):
        parts = [_filtered(views, taps, axis) for taps in enlarging_taps(scale)]
        views = np.stack(parts, axis + 1).reshape(*views.shape[:axis], -1, *views.shape[axis + 1 :])
    return views
