"""Disparity of the central view, from a dense grid. It shows whether the views agree in depth."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

PLANES = 49
WINDOW_SIGMA = 2.0


def estimate(luma: NDArray[Any], low: float = -3, high: float = 3) -> NDArray[np.float32]:
    """A plane sweep over the central row and column of (U, V, H, W), in pixels for each view.

    Each arm of that cross is scored alone and the better half counts, since an occlusion seldom
    hides a point from both sides.
    """
    middle = len(luma) // 2
    (height, width) = luma.shape[2:]
    arms = [(1, 0), (-1, 0), (0, 1), (0, -1)]
    centre = luma[middle, middle]

    def mismatch(down: int, right: int, disparity: float) -> NDArray[Any]:
        shift = np.array([[1, 0, -right * disparity], [0, 1, -down * disparity]])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        view = luma[middle + down, middle + right]
        moved = cv2.warpAffine(
            view, shift, (width, height), flags=flags, borderMode=cv2.BORDER_REFLECT
        )
        return np.asarray(np.abs(moved - centre))

    def cost(disparity: float) -> NDArray[Any]:
        steps = range(1, (len(luma) + 1) // 2)
        sums = [np.sum([mismatch(u * n, v * n, disparity) for n in steps], 0) for u, v in arms]
        down, up, right, left = (cv2.GaussianBlur(each, (0, 0), WINDOW_SIGMA) for each in sums)
        return np.asarray(np.minimum(down, up) + np.minimum(right, left))

    costs = np.stack([cost(each) for each in np.linspace(low, high, PLANES)])
    best = costs.argmin(0).clip(1, PLANES - 2)[None]
    before, least, after = (np.take_along_axis(costs, best + step, 0)[0] for step in (-1, 0, 1))
    between = (before - after) / np.maximum(2 * (before + after - 2 * least), 1e-9)
    return np.asarray(
        (best[0] + between.clip(-1, 1)) / (PLANES - 1) * (high - low) + low, np.float32
    )
