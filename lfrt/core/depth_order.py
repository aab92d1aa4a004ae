"""Where a scene's disparities lie, and which end of them is near, from two views side by side.

Parallax alone cannot tell near from far. Occlusion can: a depth edge moves with the surface in
front of it.
"""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

WORKING_SIDE = 640
MIN_SIDE = 32  # optical flow needs a few patches
EDGE_REACH = 5  # pixels to either side of a depth edge, at which its two surfaces are read
LEAST_STEP = 1.5  # of disparity across a depth edge, in pixels
CLEAR_VOTE = 0.04


class Parallax(NamedTuple):
    low: float
    middle: float
    high: float
    vote: float  # from -1 to 1

    @property
    def near(self) -> int:
        """The sign of the disparity toward the cameras, or 0 if nothing shows it."""
        return int(np.sign(self.vote)) if abs(self.vote) > CLEAR_VOTE else 0


def parallax(first: NDArray[Any], second: NDArray[Any]) -> Parallax:
    """For two luma views from 0 to 1. Disparity is the move to the left from the first."""
    if min(first.shape) < MIN_SIDE or not first.std() > 0:
        return Parallax(0, 0, 0, 0)
    shrink = max(min(1, WORKING_SIDE / max(first.shape)), MIN_SIDE / min(first.shape))
    a, b = (
        cv2.resize(view, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        for view in (first, second)
    )
    forward = _flow(a, b)
    backward = _flow(b, a)
    low, middle, high = np.percentile(-forward, (3, 50, 97)) / shrink
    vote = (_front_vote(b, a, backward) - _front_vote(a, b, forward)) / 2
    return Parallax(float(low), float(middle), float(high), vote)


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


def _flow(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.float32]:
    a, b = (np.rint(view.clip(0, 1) * 255).astype(np.uint8) for view in (first, second))
    return np.ascontiguousarray(dense_flow(a, b, 0)[..., 0])


def _front_vote(first: NDArray[Any], second: NDArray[Any], flow: NDArray[Any]) -> float:
    """From -1 to 1: whether the edges between two surfaces follow the one that moves more."""
    window = np.ones((1, 2 * EDGE_REACH + 1), np.uint8)
    least = cv2.erode(flow, window)
    most = cv2.dilate(flow, window)
    rows, columns = (np.asarray(a) for a in np.indices(first.shape, np.float32))
    own, other = (
        cv2.Sobel(cv2.GaussianBlur(view, (0, 0), 0.7), -1, 1, 0) for view in (first, second)
    )

    def misfit(move: NDArray[Any]) -> NDArray[Any]:
        seen = cv2.remap(
            other, columns + move, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        return np.asarray(np.abs(seen - own))

    # The strongest edge in the window is taken for the boundary itself.
    at_edge = (most - least > LEAST_STEP) & (np.abs(own) >= cv2.dilate(np.abs(own), window))
    votes = (misfit(least) - misfit(most))[at_edge]
    return float(votes.sum() / (np.abs(votes).sum() + 1))
