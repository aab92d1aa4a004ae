"""`guided`: a plane sweep finds the geometry, and small networks say what to make of it.

1. Once a frame, at half size: how well the corners agree on each disparity plane, as a volume
   in the central view.
2. For each view, at half size: that volume with each plane shifted gives a near and a far guess
   at the disparity.
3. At full size: the corners are warped by both guesses, and the better is refined.
4. The corners are warped by that disparity and blended by visibility, with a residual on luma.

Shapes: N scenes, V views wanted of each, and B = N·V.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core.scenes.rig_samples import CORNERS
from lfrt.core.view_weights import LAST
from lfrt.nets.descriptions import VIEWS_AT_POSITIONS
from lfrt.nets.layers import SLOPE, Trunk, conv, relative_odds

# Whole-pixel shifts between neighbouring corners, which makes the sweep a set of slices.
SHIFTS = range(-19, 20)
SHIFTS_PER_PLANE = 3
PLANES = len(SHIFTS) // SHIFTS_PER_PLANE
MAX_DISPARITY = 3.25  # pixels for each step of the grid
PAIRS = tuple(itertools.combinations(range(len(CORNERS)), 2))
COST_FLOOR = 0.002  # about the noise of 8-bit pixels


@dataclass(frozen=True)
class Config:
    plane_channels: int = 24
    volume_channels: int = 4  # for each plane; the first three start as its shifts' scores
    context_channels: int = 64
    context_layers: int = 3
    guess_channels: int = 32
    guess_layers: int = 2
    hint_channels: int = 4
    pixel_channels: int = 16
    choice_layers: int = 2
    blend_layers: int = 2
    views_in: ClassVar[int] = 2
    views_out: ClassVar[int] = LAST + 1


def sampling_grids(images: Tensor, disparity: Tensor, offsets: Tensor) -> Tensor:
    """Where to read images (I, C, H, W) so that they move by disparity times offset.

    `disparity` and the (row, column) `offsets` broadcast to (I, M, 2, H, W).
    """
    height, width = images.shape[2:]
    rows, columns = (torch.arange(n, device=images.device).float() for n in (height, width))
    step = 2 / (torch.cat([columns[-1:], rows[-1:]])[:, None, None] + 1)
    pixels = torch.stack([columns.expand(height, width), rows[:, None].expand(height, width)])
    scaled = torch.cat([offsets[:, :, 1:], offsets[:, :, :1]], 2) * step
    grids = disparity * scaled + ((pixels + 0.5) * step - 1)
    return grids.clamp(-1, 1).permute(0, 1, 3, 4, 2)


def sample(images: Tensor, grids: Tensor, mode: str) -> Tensor:
    """(I, C, M, H, W)"""
    flat = functional.grid_sample(images, grids.flatten(1, 2), mode, "border", align_corners=False)
    return torch.unflatten(flat, 2, grids.shape[1:3])


def enlarged(half: Tensor, like: Tensor) -> Tensor:
    full: Tensor = functional.interpolate(half, scale_factor=2, mode="bilinear")
    return full[:, :, : like.shape[-2], : like.shape[-1]]


def sweep(luma: Tensor) -> tuple[Tensor, Tensor]:
    """At half size: the pairs' differences (N, shifts, pairs), and the luma (N, planes)."""
    room = (SHIFTS[-1] + 1) // 2
    # One more row and column, so that an odd side halves upward.
    padded: Sequence[Tensor] = functional.pad(
        luma, (room, room + 1, room, room + 1), "replicate"
    ).split(1, 1)

    def seen_from_centre(corner: int, shift: int) -> Tensor:
        top, left = (room + (shift + 1) // 2 - shift * place // LAST for place in CORNERS[corner])
        return padded[corner][..., top : top - 2 * room or None, left : left - 2 * room or None]

    stacks = [torch.cat([seen_from_centre(c, s) for s in SHIFTS], 1) for c in range(len(CORNERS))]
    costs = [functional.avg_pool2d((stacks[a] - stacks[b]).abs(), 2) for a, b in PAIRS]
    first, *others = (stack[:, 1::SHIFTS_PER_PLANE] for stack in stacks)
    return torch.stack(costs, 2), functional.avg_pool2d(sum(others, first), 2) / len(CORNERS)


def unmatched_share(costs: Tensor, like: Tensor) -> Tensor:
    """The share of the frame that has texture, and yet no shift that clearly fits it best."""
    local = functional.avg_pool2d(costs.mean(2), (7, 1), 1, (3, 0))
    local = functional.avg_pool2d(local, (1, 7), 1, (0, 3))
    excess = local.amin(1, keepdim=True) - 0.6 * local.mean(1, keepdim=True)
    return enlarged((excess * 200 - 1).clamp(0, 1), like).mean((2, 3), keepdim=True)


class Volume(nn.Module):
    """Costs to features (N·planes, K, h, w). The planes share weights, and a context joins them."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        each = config.plane_channels
        joint = config.context_channels
        self.plane = Trunk(conv(SHIFTS_PER_PLANE * len(PAIRS) + 1, each, gain=1.4), [1])
        dilations = [(2, 4, 1)[index % 3] for index in range(config.context_layers)]
        self.context = Trunk(conv(PLANES * each, joint, 1, gain=1.4), dilations)
        self.spread = conv(joint, PLANES * each, 1, gain=0.5)
        self.head = conv(each, config.volume_channels, gain=0.5)

    def forward(self, costs: Tensor, luma: Tensor) -> Tensor:
        size = costs.shape[3:]
        logs = ((costs + COST_FLOOR).log() + 4).reshape(-1, SHIFTS_PER_PLANE, len(PAIRS), *size)
        each = self.plane(torch.cat([logs.flatten(1, 2), luma.reshape(-1, 1, *size) * 4 - 2], 1))
        joint = self.spread(self.context(each.reshape(len(costs), -1, *size)))
        each = each + joint.reshape(each.shape).contiguous(memory_format=torch.channels_last)
        volume: Tensor = self.head(functional.leaky_relu(each, SLOPE)).float()
        scores = functional.pad(logs.mean(2), (0, 0, 0, 0, 0, volume.shape[1] - SHIFTS_PER_PLANE))
        return volume - scores


class Guess(nn.Module):
    """The volume to two disparities and some hints for each view, (B, 2 + hints, h, w)."""

    disparities: Tensor
    leanings: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.guess_channels
        inputs = PLANES * config.volume_channels + len(CORNERS)
        dilations = [1 + index % 2 for index in range(config.guess_layers)]
        self.trunk = Trunk(conv(inputs, width, 1, gain=1.4), dilations)
        self.scores = conv(width, 2 * len(SHIFTS), 1, gain=0.3)
        self.hints = conv(width, config.hint_channels, 1)
        disparities = torch.tensor(SHIFTS)[:, None, None] / LAST
        self.register_buffer("disparities", disparities, persistent=False)
        self.register_buffer(
            "leanings", torch.stack([-disparities, disparities]) / 4, persistent=False
        )

    def forward(self, volume: Tensor, positions: Tensor, nearness: Tensor) -> Tensor:
        scenes = positions.shape[0]
        size = volume.shape[2:]
        planes = self.disparities[1::SHIFTS_PER_PLANE, None, None].repeat(scenes, 1, 1, 1, 1) / 2
        offsets = (positions - LAST / 2)[:, None, :, :, None, None].expand(
            -1, PLANES, -1, -1, -1, -1
        )
        moved = sample(volume, sampling_grids(volume, planes, offsets.flatten(0, 1)), "bilinear")
        own = moved.unflatten(0, (scenes, PLANES)).permute(0, 3, 1, 2, 4, 5).flatten(0, 1)
        features = self.trunk(
            torch.cat([own.flatten(1, 2), (nearness * 4 - 1).expand(-1, -1, *size)], 1)
        )
        prior = own[:, :, :SHIFTS_PER_PLANE].flatten(1, 2)[:, None] + self.leanings
        odds = relative_odds(2 * (self.scores(features).float().unflatten(1, (2, -1)) + prior), 2)
        guesses = (odds * self.disparities).sum(2) / odds.sum(2)
        return torch.cat([guesses, self.hints(features).float()], 1)


def disagreement(warped: Tensor, nearness: Tensor) -> tuple[Tensor, Tensor]:
    """Of warped corners (B, guesses, 4, H, W): their blend, and how they differ from it."""
    blends = (warped * nearness[:, None]).sum(2, keepdim=True)
    blend = blends.mean(1)
    spread = (warped - blends).flatten(1, 2).abs()
    signed = (warped.flatten(1, 2) - blend) * 10
    return blend, torch.cat([signed, 2 * spread / (spread + 0.025)], 1)


class Guided(nn.Module):
    description = VIEWS_AT_POSITIONS
    corners: Tensor

    def __init__(self, config: Config = Config()) -> None:
        super().__init__()
        self.config = config
        width = config.pixel_channels
        count = len(CORNERS)
        self.volume = Volume(config)
        self.guess = Guess(config)
        seen = 4 * count + 2 + config.hint_channels + 1
        dilations = [1 + index % 2 for index in range(config.choice_layers)]
        self.choice = Trunk(conv(seen, width, gain=1.4), dilations)
        self.choice_head = conv(width, 2, 1, gain=0.1)
        self.blend = Trunk(conv(width + 2 * count, width), [1] * config.blend_layers)
        self.blend_head = conv(width, 1 + count, gain=0.05)
        self.register_buffer("corners", torch.tensor(CORNERS).float(), persistent=False)

    def forward(self, views: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """YCbCr corners (4, 3, H, W) and (V, 2) positions on the 7x7 grid.

        Returns YCbCr views (V, 3, H, W), their disparities (V, 1, H, W), and the unmatched share.
        """
        luma = views[None, :, 0]
        costs, plane_luma = sweep(luma)
        made, disparity, grids, weights = self._render(
            luma, self.volume(costs, plane_luma), positions[None]
        )
        warped = sample(views[:, 1:], grids, "bilinear").permute(2, 1, 0, 3, 4)
        chroma = (warped * weights[:, None]).sum(2)
        return torch.cat([made, chroma], 1), disparity, unmatched_share(costs, luma)

    def luma_at(self, luma: Tensor, positions: Tensor) -> Tensor:
        """For training: corners (N, 4, H, W) and positions (N, V, 2) to (N, V, H, W)."""
        made = self._render(luma, self.volume(*sweep(luma)), positions)[0]
        return made.view(*positions.shape[:2], *luma.shape[2:])

    def _render(
        self, luma: Tensor, volume: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        offsets = positions[:, :, None] - self.corners  # (N, V, 4, 2)
        closeness = (1 - offsets.abs() / LAST).flatten(0, 1)[..., None]
        nearness = closeness[:, :, :1] * closeness[:, :, 1:]  # the bilinear weights, (B, 4, 1, 1)

        guessed = enlarged(self.guess(volume, positions, nearness), luma)
        blend, seen = disagreement(
            self._warp(luma, guessed[:, :2], offsets, "bilinear")[0], nearness
        )
        features = self.choice(torch.cat([seen, guessed, blend * 4 - 2], 1))
        choice = self.choice_head(features).float()
        far, near = guessed[:, :1], guessed[:, 1:2]
        disparity = far + (near - far) * (3 * choice[:, :1]).sigmoid() + 0.1 * choice[:, 1:]
        disparity = disparity.clamp(-MAX_DISPARITY, MAX_DISPARITY)

        warped, grids = self._warp(luma, disparity, offsets, "bicubic")
        seen = disagreement(warped, nearness)[1].to(features.dtype)
        answer = self.blend_head(self.blend(torch.cat([features, seen], 1))).float()
        odds = relative_odds(2 * answer[:, 1:], 1) * (nearness + 0.01)
        weights = odds / odds.sum(1, keepdim=True)
        made = (warped[:, 0] * weights).sum(1, keepdim=True) + 0.03 * answer[:, :1]
        return made, disparity, grids, weights

    @staticmethod
    def _warp(luma: Tensor, disparity: Tensor, offsets: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        """The corners moved by each of (B, G, H, W) disparities, (B, G, 4, H, W), and the grids."""
        scenes = luma.shape[0]
        guesses = disparity.shape[1]
        size = luma.shape[2:]
        images = luma.flatten(0, 1)[:, None]
        # The clamp bounds how far a pixel can move, which is what lets the frame be tiled.
        bounded = disparity.clamp(-MAX_DISPARITY, MAX_DISPARITY)
        # No -1, which would become a division by H·W that TensorRT cannot bound.
        bounded = bounded.reshape(scenes, offsets.shape[1] * guesses, 1, *size)
        if scenes > 1:
            bounded = bounded.repeat_interleave(len(CORNERS), 0)
        each = offsets.transpose(1, 2).flatten(0, 1)[:, :, None].expand(-1, -1, guesses, -1)
        grids = sampling_grids(images, bounded, each.flatten(1, 2)[..., None, None])
        warped = sample(images, grids, mode).reshape(
            scenes, len(CORNERS), offsets.shape[1], guesses, *size
        )
        return warped.permute(0, 2, 3, 1, 4, 5).flatten(0, 1), grids
