"""How well four cameras match under a claim about them. A guess is used only if it wins here.

Small patches of the first camera are looked for in the others, at every disparity that the claim
allows. Each patch's cost is that of its best disparity, and brightness and contrast do not count.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Floats

PATCHES = 160
RADIUS = 6  # of a patch
SPACING = 2  # of its samples
MIN_SIDE = 2 * RADIUS + 4
WIDEST, MIN_RANGE = 0.15, 24  # the disparities tried: a share of the longer side, or pixels
REFINED = 3  # of the best whole disparities
FRACTIONS = np.linspace(-0.5, 0.5, 7, dtype=np.float32)
PATCHES_AT_ONCE = 16
CELLS = 8  # along the shorter side, of which one in four is kept back from a fit
# A cost is one less the correlation.
MATCHED = 0.2
NOISE = 0.003
CLEARLY_LESS = 0.7
LEAST_VOTES = 6
MAJORITY = 5

_DOWN, _ACROSS = np.mgrid[-RADIUS : RADIUS + 1 : SPACING, -RADIUS : RADIUS + 1 : SPACING].astype(
    np.float32
)


def is_kept_back(places: Floats, size: tuple[int, int]) -> NDArray[np.bool_]:
    """For (..., 2) x and y: whether they lie in the cells that judge a fit, and so not make it."""
    cells = places // max(MIN_SIDE, min(size) // CELLS)
    return np.asarray((cells[..., 0] + 2 * cells[..., 1]) % 4 == 1)


def smoothed(lumas: Floats) -> Floats:
    """(cameras, H, W) without their noise, which resampling alone would lower."""
    return np.stack([cv2.GaussianBlur(luma.astype(np.float32), (0, 0), 1.0) for luma in lumas])


def textured_places(luma: Floats, count: int, allowed: NDArray[np.bool_] | None = None) -> Floats:
    """(up to `count`, 2): x and y of patches with detail along both axes, spread over the frame."""
    if min(luma.shape) < MIN_SIDE:
        return np.empty((0, 2), np.float32)
    mask = np.zeros(luma.shape, np.uint8)
    mask[RADIUS:-RADIUS, RADIUS:-RADIUS] = 1
    if allowed is not None:
        mask &= allowed
    spacing = max(3.0, 0.6 * (np.count_nonzero(mask) / count) ** 0.5)
    # A lamp must not outshine every other corner.
    found = cv2.goodFeaturesToTrack(luma.clip(0, 1), count, 0.001, spacing, mask=mask, blockSize=7)
    return np.asarray([] if found is None else found, np.float32).reshape(-1, 2)


def _patches(luma: Floats, centres: Floats, interpolation: int) -> Floats:
    """(..., samples) around (..., 2) centres, each with a mean of 0 and a length of about 1."""
    x = centres[..., :1] + _ACROSS.ravel()
    y = centres[..., 1:] + _DOWN.ravel()
    maps = (each.reshape(len(centres), -1, x.shape[-1]) for each in (x, y))
    seen = np.stack(
        [
            cv2.remap(luma, across, down, interpolation, borderMode=cv2.BORDER_REPLICATE)
            for across, down in zip(*maps, strict=True)
        ]
    ).reshape(x.shape)
    seen -= seen.mean(-1, keepdims=True)
    return np.asarray(seen / np.sqrt(np.einsum("...s,...s", seen, seen) + 1e-7)[..., None])


def reach_in(size: tuple[int, ...]) -> int:
    return int(max(MIN_RANGE, WIDEST * max(size)))


def costs(lumas: Floats, places: Floats, steps: Floats) -> Floats:
    """For each of the `places` in the first of the `smoothed` lumas.

    `steps` is (cameras, 2): the x and y by which a point moves for one pixel of disparity.
    """
    reach = reach_in(lumas.shape[1:])
    whole = np.arange(-reach, reach + 1, dtype=np.float32)
    moves = np.asarray(steps[1:] - steps[0], np.float32)
    found = [np.empty(0, np.float32)]
    for start in range(0, len(places), PATCHES_AT_ONCE):
        some = np.asarray(places[start : start + PATCHES_AT_ONCE], np.float32)
        rough = _costs_at(lumas, some, moves, whole[None], cv2.INTER_LINEAR)
        best = whole[np.argpartition(rough, REFINED, axis=1)[:, :REFINED]]
        nearby = (best[..., None] + FRACTIONS).reshape(len(some), -1)
        found.append(_costs_at(lumas, some, moves, nearby, cv2.INTER_CUBIC).min(1))
    return np.concatenate(found)


def correlations(
    first: Floats,
    other: Floats,
    places: Floats,
    move: Floats,
    disparities: Floats,
    interpolation: int = cv2.INTER_LINEAR,
) -> Floats:
    """(places, disparities), between two cameras."""
    if not len(places):
        return np.empty((0, disparities.shape[1]), np.float32)
    own = _patches(first, places[:, None], cv2.INTER_CUBIC)[:, 0]
    seen = _patches(other, places[:, None] + disparities[..., None] * move, interpolation)
    return np.asarray(np.einsum("pds,ps->pd", seen, own))


def _costs_at(
    lumas: Floats, places: Floats, moves: Floats, disparities: Floats, interpolation: int
) -> Floats:
    each = [
        correlations(lumas[0], luma, places, move, disparities, interpolation)
        for luma, move in zip(lumas[1:], moves, strict=True)
    ]
    return np.asarray(1 - np.mean(each, 0))


def clearly_better(new: Floats, rivals: Sequence[Floats], least_share: float = 0.1) -> bool:
    """Whether, against each rival's costs, that share of the patches gain and few lose."""

    def votes(winner: Floats, loser: Floats) -> int:
        return int(np.count_nonzero((winner + NOISE < CLEARLY_LESS * loser) & (winner < MATCHED)))

    least = max(LEAST_VOTES, least_share * len(new))
    return all(votes(new, old) >= max(least, MAJORITY * votes(old, new)) for old in rivals)
