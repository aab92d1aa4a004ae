"""Views from the cameras' maps, with no convolution. `kernels.views` is the same as one kernel.

Each camera offers two candidates for a pixel, one found from the largest disparity nearby and one
from the smallest. The eight are blended by how well they land on the pixel and agree.
"""

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.core.scenes.rig_samples import CORNERS
from lfrt.core.view_weights import (
    FRONT_WEIGHT,
    LAST,
    MIN_NEARNESS,
    MISS_KNEE,
    MISS_WEIGHT,
    NEARNESS_POWER,
    OUTSIDE_WEIGHT,
    SCORE_LIMIT,
)
from lfrt.nets.autocast import in_float32
from lfrt.nets.live.geometry import CAMERAS, SamplingGrid, as_channels, dilated, unit_of

SEED_WINDOW = 13
SEED_REACH = 72  # of all the windows in `seeds` together
AGREEING = 0.6  # seeds that are closer than this are one, which halves the work at most pixels


def seeds_of(disparity: Tensor) -> Tensor:
    """The largest and smallest disparity that can reach each pixel.

    A higher step reaches further.
    """

    def largest(own: Tensor) -> Tensor:
        found = dilated(own, SEED_WINDOW)
        coarse = functional.max_pool2d(found, 4)
        for side, least_step in ((5, 10), (9, 24), (17, 56)):
            coarse = dilated(coarse, side)
            wider = functional.interpolate(coarse, scale_factor=4)
            found = torch.where(wider - own > least_step, wider, found)
        return found

    both = as_channels(largest, torch.cat([disparity, -disparity], 1))
    high, low = both[:, :1], -both[:, 1:]
    return torch.where(high - low < AGREEING, disparity, torch.cat([high, low], 1))


def doubled(luma: Tensor, change: Tensor) -> Tensor:
    """Luma at twice the size, as four planes.

    A bilinear read of it is as sharp as a bicubic one.
    """
    taps = torch.tensor([[-0.04, 0.255, 0.905, -0.135, 0.015]], device=luma.device)
    phases = torch.cat([taps, taps.flip(1)])
    kernels = (phases[:, None, :, None] * phases[None, :, None, :]).reshape(4, 1, 5, 5)
    with in_float32(luma):
        return functional.conv2d(functional.pad(luma, [2] * 4, "replicate"), kernels) + change


def render(
    maps: Tensor,
    seeds: Tensor,
    luma: Tensor,
    positions: Tensor,
    near: Tensor,
    sampling: SamplingGrid,
) -> tuple[Tensor, Tensor]:
    """YCbCr views (N·V, 3, H, W) at positions (N, V, 2), and their disparity for each step.

    `maps` (4·N, 6, ...) are disparity, three traits and chroma. `luma` is `doubled`.
    """
    scenes = positions.shape[0]
    (height, width) = sampling.places.shape[2:]
    corners = torch.tensor(CORNERS, dtype=torch.float32, device=maps.device)
    offsets = (positions[:, None] - corners[:, None]).flatten(0, 1) / LAST  # (4·N, V, 2)
    rows, columns = offsets[:, :, None, :1, None], offsets[:, :, None, 1:, None]
    nearness = (1 - rows.abs()) * (1 - columns.abs())
    distance = rows.abs().maximum(columns.abs())
    # x and y are planes until they are read. ONNX Runtime is slow on a last axis of two.
    unit = sampling.unit[0]
    steps = torch.cat([columns, rows], 3)[..., None] * unit

    def read(image: Tensor, grids: Tensor, mode: str, padding: str = "border") -> Tensor:
        """(4·N, C, V, seeds, H, W)"""
        flat = grids.flatten(4).transpose(3, 4).reshape(grids.shape[0], -1, width, 2)
        seen = functional.grid_sample(image, flat, mode, padding, False)
        return seen.reshape(*image.shape[:2], -1, grids.shape[2], height, width)

    def towards(disparity: Tensor) -> Tensor:
        return sampling.places - disparity[:, :, :, None] * steps

    own = maps[:, :1]
    here = read(own.detach(), sampling.places.expand(maps.shape[0], 1, 1, -1, -1, -1), "nearest")[
        :, 0
    ]
    starts = read(seeds, towards(here), "nearest")[:, :, :, 0].transpose(1, 2)
    disparity = read(own, towards(starts), "nearest")[:, 0]
    grids = towards(disparity)
    # Clamping first gives the border's values, and ONNX Runtime reads three times as fast.
    edge = 1 - unit_of(maps)[0] / 2
    seen = read(maps, grids.minimum(edge).maximum(-edge), "bilinear", "zeros")
    found, bias, strictness, falloff, blue, red = seen.unbind(1)
    light = read(functional.pixel_shuffle(luma, 2), grids, "bilinear")[:, 0]
    outside = ((grids.abs() - 1) / unit).clamp(0, 4).sum(3)
    miss = ((found - disparity).abs() * distance).clamp(max=4)
    scores = 2 * (bias + falloff * distance) - MISS_WEIGHT * miss / (1 + MISS_KNEE * miss)
    scores = (scores - OUTSIDE_WEIGHT * outside).clamp(-SCORE_LIMIT, SCORE_LIMIT)
    prior = (nearness + MIN_NEARNESS) ** NEARNESS_POWER * scores.exp()

    def total(x: Tensor) -> Tensor:
        return torch.unflatten(x, 0, (scenes, CAMERAS)).sum(1).sum(2, keepdim=True)

    def off_the_blend(x: Tensor) -> Tensor:
        blend = total(prior * x) / total(prior)
        return (torch.unflatten(x, 0, (scenes, CAMERAS)) - blend[:, None]).flatten(0, 1)

    spread = off_the_blend(light) * (6 + 12 * strictness)
    ahead = off_the_blend(disparity).detach() * near[..., None]
    in_front = 1 + FRONT_WEIGHT * (ahead.clamp(-2.5, 2.5) - ahead.clamp(-0.5, 0.5))
    weights = prior * in_front / (1 + spread * spread).square()
    sums = [total(weights * x) for x in (light, blue, red, disparity)]
    made = (torch.cat(sums, 2) / total(weights)).flatten(0, 1)
    return made[:, :3], made[:, 3:] / -LAST
