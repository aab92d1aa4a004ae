"""What is measured over a whole frame: where its disparities lie, and how well the cameras agree.

Every step is a smooth function of the pixels, so nothing jumps between the frames of a video.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.nets.layers import relative_odds
from lfrt.nets.live.geometry import (
    COST_FLOOR,
    SamplingGrid,
    Sweep,
    box,
    directions,
    enlarged,
    places_of,
    seen_by_partners,
    smoothed,
    unit_of,
)

WIDEST = 0.14  # of the frame's longer side: the largest disparity that is looked for
MIN_RANGE = 20.0  # pixels, however small the frame
SEARCH_PLANES = 49
CENTRED = 9.0  # pixels: an estimate this close to the scene's centre is replaced by the centre
# The ratio of the vertical baseline to the horizontal is looked for within these factors of 1.
COARSE_ASPECT = 2.0
FINE_ASPECT = 1.05
UNMATCHED_COST = 0.024  # of luma, over a patch


def _mean(x: Tensor) -> Tensor:
    return x.mean((2, 3), keepdim=True).mean(0, keepdim=True)


def _steps(count: int, like: Tensor) -> Tensor:
    """From -1 to 1, on the channel axis."""
    return torch.tensor([2 * n / (count - 1) - 1 for n in range(count)], device=like.device).view(
        1, -1, 1, 1
    )


def _least(costs: Tensor, choices: Tensor, sharpness: float) -> Tensor:
    odds = relative_odds(-sharpness * costs.log(), 1)
    return (odds * choices).sum(1, keepdim=True) / odds.sum(1, keepdim=True)


def _errors(image: Tensor, disparities: Tensor, unit: Tensor) -> Tensor:
    """(4, 3, K, h, w), for disparities in the frame's own pixels."""
    # With zeros that follow from no pixel, back ends would store each plane's grid for good.
    every = disparities + 0 * image
    return (
        seen_by_partners(image, every, SamplingGrid(places_of(image), unit)) - image[:, None]
    ).abs()


def _stretched(unit: Tensor, log_aspect: Tensor) -> Tensor:
    return unit * torch.cat([torch.ones_like(log_aspect), log_aspect.exp()], 1)


def _rebased(estimate: Tensor, slack: float) -> Tensor:
    """The scene's centre wherever a sweep around that reaches the estimate, else the estimate."""
    centre = _mean(estimate)
    centre = centre + _mean((estimate - centre).clamp(-2 * slack, 2 * slack))
    # In a deep scene the centre suits few pixels, so the estimate is trusted more.
    depth = _mean((estimate - centre).abs()) / CENTRED
    kept = slack * (0.25 + 0.75 / (1 + depth.square().square()))
    return estimate - (estimate - centre).minimum(kept).maximum(-kept)


def _local_mean(x: Tensor, side: int) -> Tensor:
    return box(x, side) / box(torch.ones_like(x[:1, :1]), side)


def _coarse_aspect(image: Tensor, planes: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Its logarithm, and how sure it is from 0 to 1 that this is not zero."""
    across = _least(box(_errors(image, planes, unit)[:, 0], 5) + COST_FLOOR / 4, planes, 12)
    logs = _steps(33, image) * math.log(COARSE_ASPECT)
    costs = _mean(_errors(image, across * logs.exp(), unit)[:, 1].clamp(max=0.02)) + COST_FLOOR / 4
    sure = (8 * (costs[:, 16:17] / costs.amin(1, keepdim=True) - 1.06)).clamp(0, 1)
    return sure * _least(costs, logs, 100), sure


def _finer_aspect(image: Tensor, estimate: Tensor, unit: Tensor) -> Tensor:
    logs = _steps(9, image) * math.log(FINE_ASPECT)
    errors = _errors(image, estimate * logs.exp(), unit).clamp(max=0.02)
    across, down = (_least(_mean(errors[:, pair]) + COST_FLOOR / 4, logs, 200) for pair in (0, 1))
    return down - across


def first_estimate(sweep: Sweep, luma: Tensor) -> tuple[Tensor, Tensor]:
    """The disparity around which the last sweep looks, at half size, and the rig's `unit`."""
    unit = unit_of(luma)
    half = functional.avg_pool2d(luma, 2)
    quarter = functional.avg_pool2d(half, 2)
    eighth = smoothed(functional.avg_pool2d(quarter, 2))
    eighth = eighth - _local_mean(eighth, 9)  # cameras differ in brightness
    planes = _steps(SEARCH_PLANES, luma) * (2 * WIDEST / unit.amin(1, keepdim=True)).clamp(
        min=MIN_RANGE
    )
    log_aspect, sure = _coarse_aspect(eighth, planes, unit)

    costs = box(_errors(eighth, planes, _stretched(unit, log_aspect)).clamp(max=0.04).mean(1), 7)
    # The whole scene's costs decide where a neighbourhood has no texture of its own.
    estimate = _least(costs + 0.3 * _mean(costs) + COST_FLOOR / 4, planes, 12)
    for factor, image in ((4, quarter), (2, half)):
        base = _rebased(_local_mean(estimate, 5), CENTRED * factor) / factor
        base = base if factor == 4 else enlarged(base)
        sampling = SamplingGrid(places_of(base), _stretched(unit, log_aspect) * factor)
        estimate = sweep(image, smoothed(image), base, sampling).disparity * factor
        if factor == 4:
            log_aspect = log_aspect + sure * _finer_aspect(
                smoothed(quarter), enlarged(estimate), sampling.unit / factor
            )
    base = _rebased(_local_mean(functional.avg_pool2d(estimate, 2), 3), CENTRED)
    return enlarged(base, 4), _stretched(unit, log_aspect)


def misfit(smooth: Tensor, disparity: Tensor, sampling: SamplingGrid) -> Tensor:
    """The error against each partner, where the partners all have the point in their frames."""
    places = sampling.places.permute(0, 2, 3, 1).expand(smooth.shape[0], -1, -1, -1)
    own = functional.grid_sample(smooth, places, "bilinear", "border", False)
    # Noise cancels in the mean of a few pixels, and a wrong object does not.
    errors = box(seen_by_partners(smooth, disparity, sampling)[:, :, 0] - own, 3).abs()
    diagonal = directions(own)[:, 2, :, None, None] * sampling.unit
    beyond = ((sampling.places + disparity * diagonal).abs() - 1) / sampling.unit
    return errors.clamp(max=2.5 * UNMATCHED_COST) * (-beyond.amax(1, keepdim=True)).clamp(0, 1)


def unmatched_share(misfits: Tensor) -> Tensor:
    """In the worst camera. An occluded patch still matches one partner, and a lost object none."""
    patches = box(functional.avg_pool2d(misfits, 4), 3).amin(1, keepdim=True)
    lost = (4 * (patches / UNMATCHED_COST - 1)).clamp(0, 1)
    return lost.mean((2, 3), keepdim=True).amax(0, keepdim=True)


def near_sign(half: Tensor, sampling: SamplingGrid) -> Tensor:
    """The sign of the disparity toward the cameras. A pixel that a partner does not see lies behind
    what that partner sees there."""
    ahead = seen_by_partners(half, half, sampling)[:, :, 0] - half
    votes = (ahead - ahead.clamp(-1, 1)).clamp(-2, 2)
    balance = _mean(votes.sum(1, keepdim=True)) / (_mean(votes.abs().sum(1, keepdim=True)) + 0.002)
    return (balance / 0.05).clamp(-1, 1)
