"""Views along the baseline, with no convolution. `kernels.pair_views` is the same as one kernel.

Each camera's disparity is carried to the view, where the nearest surface wins. Each camera then
offers two candidates for a pixel: that surface, and the farthest one close by. A *height* is a
disparity with the sign that makes it rise toward the cameras.
"""

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.core.view_weights import (
    BACK_REACH,
    HIDING_PIXELS,
    LAST,
    MIN_DISTANCE,
    MIN_SHARE,
    MISSING_PIXELS,
    NOTHING,
    PAIR_OUTSIDE_WEIGHT,
    SCORE_LIMIT,
    WIDEST_HOLE,
)
from lfrt.nets.live.geometry import SamplingGrid

CAMERAS = 2


def carried(heights: Tensor, moves: Tensor) -> Tensor:
    """(2·N, V, H, W): the greatest height that lands within a pixel of each pixel."""
    width = moves.shape[3]
    columns = torch.arange(width, device=moves.device).float()
    # It has spare columns at both ends, for whatever leaves the frame.
    empty = functional.pad(0 * moves, [2, 1]) + NOTHING
    landing = (columns + moves).floor().maximum(columns[:1] - 2).minimum(columns[-1:] + 1) + 2
    landed = empty.scatter_reduce(3, landing.long(), heights + 0 * moves, "amax")
    return landed[..., 2:-1].maximum(landed[..., 1:-2])


def filled(front: Tensor) -> Tensor:
    """A hole takes the farther of the surfaces at its two ends."""
    left = right = torch.where(front > NOTHING, front, -NOTHING)
    for step in (2**power for power in range(WIDEST_HOLE.bit_length())):
        before = functional.pad(left, [step, 0], value=-NOTHING)[..., :-step]
        after = functional.pad(right, [0, step], value=-NOTHING)[..., step:]
        left = torch.where(left < -NOTHING, left, before)
        right = torch.where(right < -NOTHING, right, after)
    farther = left.minimum(right)
    return torch.where(farther < -NOTHING, farther, 0)


def render(
    maps: Tensor,
    seeds: Tensor,
    luma: Tensor,
    positions: Tensor,
    near: Tensor,
    sampling: SamplingGrid,
) -> tuple[Tensor, Tensor]:
    """The arguments and results are those of `live`'s `render`, for two cameras."""
    scenes = positions.shape[0]
    (height, width) = sampling.places.shape[2:]
    cameras = torch.arange(CAMERAS, device=maps.device).float()[:, None]
    offsets = (positions[:, None, :, 1] / LAST - cameras).flatten(0, 1)[..., None, None]

    def by_scene(x: Tensor) -> Tensor:
        return torch.unflatten(x, 0, (scenes, CAMERAS))

    # An edge's mixed pixels go with the surface in front.
    nearest = (seeds * near).amax(1, keepdim=True)
    own = by_scene(carried(nearest, nearest.detach() * near * offsets))
    front = torch.where(own > NOTHING, own, filled(own.amax(1))[:, None]).flatten(0, 1)
    back = -functional.max_pool2d(-front, (1, 2 * BACK_REACH + 1), 1, (0, BACK_REACH))
    places = sampling.places.permute(0, 2, 3, 1).expand(maps.shape[0], -1, -1, -1)
    in_tile = [functional.grid_sample(x, places, "nearest", "border", False) for x in (front, back)]

    # From here on, each tensor is (2·N, V, the two candidates, H, W).
    offsets = offsets[:, :, None]
    near = near[..., None]
    unit = sampling.unit[:, :1, None]
    disparity = torch.stack(in_tile, 2) * near
    across = sampling.places[:, :1, None] - disparity * offsets * unit
    grids = torch.stack([across, sampling.places[:, 1:, None].expand_as(across)], -1)

    def read(image: Tensor) -> Tensor:
        flat = grids.reshape(grids.shape[0], -1, width, 2)
        seen = functional.grid_sample(image, flat, "bilinear", "border", False)
        return seen.reshape(*image.shape[:2], -1, 2, height, width)

    found, bias, strictness, falloff, blue, red = read(maps).unbind(1)
    light = read(functional.pixel_shuffle(luma, 2))[:, 0]
    distance = offsets.abs()
    ahead = (found - disparity) * near
    hidden = (ahead * distance.clamp(min=MIN_DISTANCE) / HIDING_PIXELS).clamp(0, 6)
    missed = ahead.clamp(max=0) * distance / MISSING_PIXELS
    outside = ((across.detach().abs() - 1) / unit).clamp(0, 2)
    is_back = torch.arange(2, device=maps.device).float()[:, None, None]
    scores = 2 * (bias + falloff * distance - is_back * strictness) - PAIR_OUTSIDE_WEIGHT * outside
    prior = (1 - distance).clamp(min=MIN_SHARE) * scores.clamp(-SCORE_LIMIT, SCORE_LIMIT).exp()
    weights = prior * (1 / (1 + missed * missed) + MIN_SHARE) / (1 + hidden.square().square())

    def total(x: Tensor) -> Tensor:
        return by_scene(x).sum(1).sum(2, keepdim=True)

    sums = [total(weights * x) for x in (light, blue, red, disparity)]
    made = (torch.cat(sums, 2) / total(weights)).flatten(0, 1)
    return made[:, :3], made[:, 3:] / -LAST
