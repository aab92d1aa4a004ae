"""Quality by the papers' protocol: the mean of each new view's score on luma."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.grid import Grid

BORDER = 22
PERFECT_DB = 120.0  # keeps an exact view from making a mean infinite
SSIM_WINDOW = 11


def psnr(result: NDArray[Any], truth: NDArray[Any], peak: float = 1.0) -> float:
    error = np.mean(np.square(np.subtract(result, truth, dtype=np.float64))) / peak**2
    return float(-10 * np.log10(np.maximum(error, 10 ** (-PERFECT_DB / 10))))


def ssim(result: NDArray[Any], truth: NDArray[Any], data_ranges: Sequence[float]) -> list[float]:
    """Wang et al.'s SSIM: a Gaussian window of sigma 1.5, and population covariance."""

    import cv2  # here, since the runtime imports this module and must start quickly

    def local_mean(image: NDArray[Any]) -> NDArray[Any]:
        edge = SSIM_WINDOW // 2
        return cv2.GaussianBlur(image, (SSIM_WINDOW, SSIM_WINDOW), 1.5)[edge:-edge, edge:-edge]

    x, y = result.astype(np.float64), truth.astype(np.float64)
    mean_x = local_mean(x)
    mean_y = local_mean(y)
    means = 2 * mean_x * mean_y
    squares = mean_x**2 + mean_y**2
    covariance = 2 * local_mean(x * y) - means
    variances = local_mean(x * x + y * y) - squares
    return [
        float(np.mean((means + c1) * (covariance + c2) / ((squares + c1) * (variances + c2))))
        for c1, c2 in np.square(np.outer(data_ranges, (0.01, 0.03)))
    ]


def scored_views(
    result: NDArray[Any], truth: NDArray[Any], grid: Grid | None, border: int = BORDER
) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """(result, truth) for each view, clipped and without the border.

    With a `grid` that adds views, those that its cameras captured are left out.
    """
    is_new = ~grid.is_captured if grid and grid.adds_views else np.ones(truth.shape[:2], bool)
    inner = np.s_[border : truth.shape[2] - border, border : truth.shape[3] - border]
    return [(result[u, v][inner].clip(0, 1), truth[u, v][inner]) for u, v in np.argwhere(is_new)]


def mean_psnr(
    result: NDArray[Any], truth: NDArray[Any], grid: Grid | None, border: int = BORDER
) -> float:
    return float(np.mean([psnr(*pair) for pair in scored_views(result, truth, grid, border)]))
