"""Cameras that are out of step, found from what moves in a take."""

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
PATCHES = 50
MOVED = 0.02  # of the bright level
STEP = 0.5  # of the disparities that are tried

Correct = Callable[[int, Floats], Floats]  # a camera, and its luma at full size


def find_lags(take: Take, encoding: Encoding, steps: Floats, correct: Correct | None) -> list[int]:
    """For each of four cameras, by how many frames later it shows what the others show.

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
    second, third, fourth = (np.concatenate(camera, 1) for camera in zip(*volumes, strict=True))
    if second.shape[1] < matching.LEAST_VOTES:
        return [0] * 4
    costs = np.array(
        [[1 - (a + b + fourth).max(2) / 3 for b in third] for a in second]
    )  # (each one's lags, patches)
    best = np.unravel_index(costs.clip(max=matching.MATCHED).mean(3).argmin(), costs.shape[:3])
    if not matching.clearly_better(costs[best], [costs[0, 0, 0]]):
        return [0] * 4
    lags = [0, *(choices[camera][index] for camera, index in enumerate(best, 1))]
    usual = max(lags, key=lags.count)
    return [lag - usual for lag in lags]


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
