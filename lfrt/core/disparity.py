"""Disparity of the central view, from a grid or a row. It shows whether they agree in depth."""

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
    rows, columns, height, width = luma.shape
    centre = luma[rows // 2, columns // 2]

    def mismatch(down: int, right: int, disparity: float) -> NDArray[Any]:
        shift = np.array([[1, 0, -right * disparity], [0, 1, -down * disparity]])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        view = luma[rows // 2 + down, columns // 2 + right]
        moved = cv2.warpAffine(
            view, shift, (width, height), flags=flags, borderMode=cv2.BORDER_REFLECT
        )
        return np.asarray(np.abs(moved - centre))

    def cost_of_arm(down: int, right: int, disparity: float) -> NDArray[Any]:
        steps = range(1, ((rows if down else columns) + 1) // 2)
        total = np.sum([mismatch(down * n, right * n, disparity) for n in steps], 0)
        return np.asarray(cv2.GaussianBlur(total, (0, 0), WINDOW_SIGMA))

    def cost(disparity: float) -> NDArray[Any]:
        better_halves = [
            np.minimum(cost_of_arm(u, v, disparity), cost_of_arm(-u, -v, disparity))
            for u, v, count in ((1, 0, rows), (0, 1, columns))
            if count > 2
        ]
        return np.asarray(np.sum(better_halves, 0))

    costs = np.stack([cost(each) for each in np.linspace(low, high, PLANES)])
    best = costs.argmin(0).clip(1, PLANES - 2)[None]
    before, least, after = (np.take_along_axis(costs, best + step, 0)[0] for step in (-1, 0, 1))
    between = (before - after) / np.maximum(2 * (before + after - 2 * least), 1e-9)
    return np.asarray(
        (best[0] + between.clip(-1, 1)) / (PLANES - 1) * (high - low) + low, np.float32
    )
