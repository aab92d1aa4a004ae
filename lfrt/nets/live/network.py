"""`live`: geometry once for each camera, and then each view by sampling alone.

The methods below `forward` are its parts, in the order in which they run. A part that reads other
cameras takes those whole, as well as the tile that it works on.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from lfrt.core.view_weights import LAST
from lfrt.model import DENSE, POSITIONS, VIEWS, Description, Part
from lfrt.nets.descriptions import VIEWS_AT_POSITIONS
from lfrt.nets.layers import conv
from lfrt.nets.live import survey
from lfrt.nets.live.geometry import (
    HINTS,
    Refine,
    SamplingGrid,
    Sweep,
    enlarged,
    extremes,
    places_of,
    smoothed,
)
from lfrt.nets.live.rendering import SEED_REACH, doubled, render, seeds_of


@dataclass(frozen=True)
class Config:
    sweep_channels: int = 48
    sweep_layers: int = 6
    refine_channels: int = 16
    refine_layers: int = 3
    views_in: ClassVar[int] = 2
    views_out: ClassVar[int] = LAST + 1


class Live(nn.Module):
    def __init__(self, config: Config = Config()) -> None:
        super().__init__()
        self.config = config
        self.sweep = Sweep(config.sweep_channels, config.sweep_layers)
        self.hints = conv(config.sweep_channels, HINTS, 1)
        self.refine = Refine(config.refine_channels, config.refine_layers)

    @property
    def description(self) -> Description:
        placed = ("places", "unit", "near")
        parts = (
            Part("prepare", (VIEWS,), ("luma", "smooth"), 1),
            Part("locate", ("luma",), ("base", "places", "half_places", "unit"), None),
            Part(
                "match",
                ("luma", "base", "half_places", "unit", "smooth"),
                ("half", "hints", "misfit"),
                self.sweep.reach + 2,
                whole=(4,),
            ),
            Part("judge", ("half", "misfit", "half_places", "unit"), ("near", "unmatched"), None),
            Part(
                "describe",
                (VIEWS, "half", "hints", *placed, "luma", "half"),
                ("surface", "fine"),
                self.refine.reach,
                whole=(6, 7),
            ),
            Part("seed", ("surface",), ("seeds",), SEED_REACH),
            Part(
                "draw",
                (*placed, "surface", "seeds", "fine", POSITIONS),
                (DENSE, "disparity"),
                0,
                whole=(3, 4, 5),
                kernel="views",
            ),
        )
        return replace(VIEWS_AT_POSITIONS, multiple=8, parts=parts)

    def luma_at(self, luma: Tensor, positions: Tensor) -> Tensor:
        """For fine-tuning: corners (N, 4, H, W) and positions (N, V, 2) to (N, V, H, W)."""
        height, width = luma.shape[2:]
        padded = nn.functional.pad(luma, [0, -width % 8, 0, -height % 8], "replicate")[:, :, None]
        grey = torch.cat([padded, torch.full_like(padded, 128 / 255).expand(-1, -1, 2, -1, -1)], 2)
        made = [self(*scene)[0][:, 0] for scene in zip(grey, positions, strict=True)]
        return torch.stack(made)[..., :height, :width]

    def forward(self, views: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """YCbCr corners (4, 3, H, W), with sides that 8 divides, and (V, 2) grid positions.

        Returns YCbCr views (V, 3, H, W), their disparities (V, 1, H, W), and the unmatched share.
        """
        luma, smooth = self.prepare(views)
        base, places, half_places, unit = (each.detach() for each in self.locate(luma))
        half, hints, misfit = self.match(luma, base, half_places, unit, smooth)
        near, unmatched = self.judge(half, misfit, half_places, unit)
        near = near.detach()
        surface, fine = self.describe(views, half, hints, places, unit, near, luma, half)
        return (
            *self.draw(places, unit, near, surface, self.seed(surface), fine, positions),
            unmatched,
        )

    def prepare(self, views: Tensor) -> tuple[Tensor, Tensor]:
        return views[:, :1].clone(), smoothed(views[:, :1])

    def locate(self, luma: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        base, unit = survey.first_estimate(self.sweep, luma)
        return base, places_of(luma), places_of(base), unit

    def match(
        self, luma: Tensor, base: Tensor, places: Tensor, unit: Tensor, smooth: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        swept = self.sweep(luma, smooth, base, SamplingGrid(places, unit))
        return (
            swept.disparity,
            self.hints(swept.features),
            survey.misfit(smooth, swept.disparity, SamplingGrid(places, unit)),
        )

    def judge(
        self, half: Tensor, misfit: Tensor, places: Tensor, unit: Tensor
    ) -> tuple[Tensor, Tensor]:
        return survey.near_sign(half, SamplingGrid(places, unit)), survey.unmatched_share(misfit)

    def describe(
        self,
        views: Tensor,
        half: Tensor,
        hints: Tensor,
        places: Tensor,
        unit: Tensor,
        near: Tensor,
        all_luma: Tensor,
        all_half: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Each camera's disparity, traits and chroma, and its luma at twice the size."""
        guesses = enlarged(torch.cat([half, *extremes(half, 5)], 1))
        sampling = SamplingGrid(places, unit)
        refined = self.refine(
            views, guesses, enlarged(hints.float()), all_luma, all_half, near, sampling
        )
        surface = torch.cat([refined.disparity, refined.traits, views[:, 1:]], 1)
        return surface, doubled(views[:, :1], refined.luma_change)

    def seed(self, surface: Tensor) -> Tensor:
        return seeds_of(surface[:, :1].detach())

    def draw(
        self,
        places: Tensor,
        unit: Tensor,
        near: Tensor,
        surface: Tensor,
        seeds: Tensor,
        fine: Tensor,
        positions: Tensor,
    ) -> tuple[Tensor, Tensor]:
        return render(surface, seeds, fine, positions[None], near, SamplingGrid(places, unit))
