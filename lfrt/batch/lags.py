"""Cameras that are out of step, found from what moves in a take."""

import itertools
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core import matching
from lfrt.core.aliases import Floats
from lfrt.core.encoding import Encoding
from lfrt.core.fitting import shrunk
from lfrt.core.intake import exposed_luma
from lfrt.core.io.takes import Take

MOST_LAG = 6  # frames
WORKING_SIDE = 320
MOMENTS = 3
MOST_TOGETHER = 3
PATCHES = 50
MOVED = 0.02  # of the bright level
STEP = 0.5  # of the disparities that are tried

Correct = Callable[[int, Floats], Floats]  # a camera, and its luma at full size


def find_lags(take: Take, encoding: Encoding, steps: Floats, correct: Correct | None) -> list[int]:
    """For each camera, by how many frames later it shows what the others show.

    They are all zero unless the moving parts match clearly better so.
    """
    moments = take.spread(MOMENTS)
    # A camera's clock may also be off by just as much as it seems to start late.
    together = take.frames[moments[0], 0] - take.frames[moments[0]]
    choices = [sorted({*range(-MOST_LAG, MOST_LAG + 1), int(lag)}, key=abs) for lag in together]
    choices[0] = [0, 1, -1]  # its neighbours show what moves
    volumes = []
    for moment in moments:
        lumas = [
            _lumas(take, camera, moment, lags, encoding, correct)
            for camera, lags in enumerate(choices)
        ]
        volumes.append(_correlations(lumas, steps))
    others = [np.concatenate(camera, 1) for camera in zip(*volumes, strict=True)]
    # Cameras that are tried together must agree on a disparity too, but their choices multiply.
    groups = [others] if len(others) <= MOST_TOGETHER else [[each] for each in others]
    best = [index for group in groups for index in _best_choices(group)]
    lags = [0, *(choices[camera][index] for camera, index in enumerate(best, 1))]
    usual = max(lags, key=lags.count)
    return [lag - usual for lag in lags]


def _best_choices(cameras: list[Floats]) -> list[int]:
    """Each one's index among its lags, from their correlations. The first stands for no lag."""
    counts = [len(camera) for camera in cameras]
    if cameras[0].shape[1] < matching.LEAST_VOTES:
        return [0] * len(cameras)
    *earlier, last = cameras
    sums = (sum(chosen) + last for chosen in itertools.product(*earlier))
    costs = np.concatenate([1 - each.max(2) / len(cameras) for each in sums])
    best = int(costs.clip(max=matching.MATCHED).mean(1).argmin())
    is_clear = matching.clearly_better(costs[best], [costs[0]])
    return list(map(int, np.unravel_index(best if is_clear else 0, counts)))


def _lumas(
    take: Take,
    camera: int,
    moment: int,
    lags: list[int],
    encoding: Encoding,
    correct: Correct | None,
) -> Floats:
    """(lags, H, W). Beyond its ends, a video repeats its first or last frame."""
    numbers = np.clip(take.frames[moment, camera] + np.array(lags), 0, take.count(camera) - 1)
    wanted = sorted(set(numbers.tolist()))
    lumas = {}
    for number, pixels in zip(wanted, take.read_camera(camera, wanted), strict=True):
        luma = exposed_luma(pixels[None, None], encoding)[0, 0]
        [[lumas[number]]] = shrunk(
            [(correct(camera, luma) if correct else luma)[None]], WORKING_SIDE
        )
    return matching.smoothed(np.stack([lumas[number] for number in numbers]))


def _correlations(lumas: list[Floats], steps: Floats) -> list[Floats]:
    """For each camera but the first: (lags, patches, disparities)."""
    now, after, before = lumas[0]
    change = cv2.blur(np.minimum(np.abs(after - now), np.abs(before - now)), (7, 7))
    places = matching.textured_places(now, PATCHES, change > MOVED)
    reach = matching.reach_in(now.shape)
    disparities: NDArray[Any] = np.arange(-reach, reach + STEP, STEP, dtype=np.float32)[None]
    return [
        np.stack([matching.correlations(now, luma, places, move, disparities) for luma in others])
        for others, move in zip(lumas[1:], steps[1:] - steps[0], strict=True)
    ]
