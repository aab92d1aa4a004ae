"""Where a scene's disparities lie, and which end of them is near, from the ends of a row."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core import stereo
from lfrt.core.display.views import Picture

WORKING_SIZE = (400, 1024)  # at most
# Small views are stretched across by up to this, since a step of one pixel hides nothing.
MOST_STRETCH = 3
RANGE = (3, 50, 97)  # percentiles
CLEAR_OCCLUSION = 0.2  # a weaker vote is often wrong on generated scenes
GUESSED = "Nothing in {} shows clearly which way is near, so that is a guess."


class Parallax(NamedTuple):
    low: float = 0
    middle: float = 0
    high: float = 0
    votes: stereo.NearVotes = stereo.NearVotes()

    @property
    def near(self) -> int:
        """The sign of the disparity toward the cameras. Without any sign of it, the first view is
        taken for the leftmost."""
        return -self.votes.near

    @property
    def is_guessed(self) -> bool:
        return self.votes.occlusion * self.votes.near < CLEAR_OCCLUSION


def parallax(first: Picture, last: Picture, steps: float) -> Parallax:
    """Between two views that are this many columns apart."""
    height, width = first.shape[:2]
    size = min(WORKING_SIZE[1], MOST_STRETCH * width), min(WORKING_SIZE[0], height)
    if not steps or min(size) < stereo.MIN_SIDE:
        return Parallax()
    pictures, disparity, is_sure = stereo.searched(first, last, size)
    if not is_sure.any():
        return Parallax()
    # The matcher counts a move to the right as positive.
    in_steps = np.percentile(-disparity[is_sure], RANGE) * width / size[0] / steps
    low, middle, high = in_steps.tolist()
    return Parallax(low, middle, high, stereo.near_votes(pictures, disparity, is_sure))


def parallax_of(views: NDArray[Any]) -> Parallax:
    """Along a grid's central row."""
    row = views[(len(views) - 1) // 2]
    return parallax(row[0], row[-1], len(row) - 1)


def usual(frames: list[Parallax]) -> Parallax:
    """Of a take."""
    lows, middles, highs, votes = zip(*frames, strict=True)
    mean_votes = stereo.NearVotes(*np.mean(votes, 0).tolist())
    return Parallax(min(lows), float(np.median(middles)), max(highs), mean_votes)
