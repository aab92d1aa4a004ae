"""`pair`: a matcher's disparity, mended at its edges, and then each view by sampling alone.

The methods below `forward` are its parts, in the order in which they run.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from lfrt.core.view_weights import LAST
from lfrt.model import DENSE, MATCHES, POSITIONS, VIEWS, Description, Part, Port, Watch
from lfrt.nets.descriptions import VIEWS_AT_POSITIONS
from lfrt.nets.live.geometry import (
    Refine,
    SamplingGrid,
    box,
    extremes,
    places_of,
    seen_by_partners,
    squashed,
    unit_of,
)
from lfrt.nets.live.rendering import doubled
from lfrt.nets.live.survey import UNMATCHED_COST
from lfrt.nets.pair.rendering import CAMERAS, render

EDGE_WINDOW = 7  # within which a depth edge may move
UNMATCHED_LIMIT = 0.15  # occlusion alone leaves up to half of this
PATCH = 7


@dataclass(frozen=True)
class Config:
    channels: int = 32
    layers: int = 3
    views_in: ClassVar[tuple[int, int]] = (1, CAMERAS)
    views_out: ClassVar[tuple[int, int]] = (1, LAST + 1)


class Pair(nn.Module):
    def __init__(self, config: Config = Config()) -> None:
        super().__init__()
        self.config = config
        self.edges = Refine(config.channels, config.layers, pairs=1)
        with torch.no_grad():  # it starts by trusting the matcher
            self.get_parameter("edges.maps_head.bias")[:2] = -1

    @property
    def description(self) -> Description:
        placed = ("places", "unit", "near")
        parts = (
            Part("prepare", (VIEWS,), ("pixels", "luma", "first", "sure", "signs"), 0),
            Part("judge", ("luma", "first", "sure", "signs"), (*placed, "unmatched"), None),
            Part(
                "describe",
                ("pixels", "first", "sure", *placed, "luma", "first"),
                ("surface", "fine", "seeds"),
                self.edges.reach,
                whole=(6, 7),
            ),
            Part(
                "draw",
                (*placed, "surface", "seeds", "fine", POSITIONS),
                (DENSE, "disparity"),
                0,
                whole=(3, 4, 5),
                kernel="pair",
            ),
        )
        return replace(
            VIEWS_AT_POSITIONS,
            views_in=self.config.views_in,
            views_out=self.config.views_out,
            inputs=(*VIEWS_AT_POSITIONS.inputs, *(Port(name, "batch", "map") for name in MATCHES)),
            watches=(Watch("unmatched", UNMATCHED_LIMIT, key=2),),
            parts=parts,
        )

    def forward(self, views: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """YCbCr cameras (2, 3, H, W), then each of the matcher's maps (1, 1, H, W), and last the
        (V, 2) grid positions.

        Returns YCbCr views (V, 3, H, W), their disparities (V, 1, H, W), and the unmatched share.
        """
        *maps, positions = others
        planes = torch.cat([views, torch.cat(maps).expand(-1, 3, -1, -1)])
        pixels, luma, first, sure, signs = self.prepare(planes)
        places, unit, near, unmatched = self.judge(luma, first, sure, signs)
        surface, fine, seeds = self.describe(pixels, first, sure, places, unit, near, luma, first)
        return *self.draw(places, unit, near, surface, seeds, fine, positions), unmatched

    def prepare(self, planes: Tensor) -> tuple[Tensor, ...]:
        """The maps follow the cameras."""
        pixels, maps = planes[:CAMERAS], planes[CAMERAS:, :1]
        return tuple(each.clone() for each in (pixels, pixels[:, :1], *maps.split(CAMERAS)))

    def judge(
        self, luma: Tensor, first: Tensor, sure: Tensor, signs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A patch is unmatched if both cameras are unsure of it, and it looks otherwise in the
        partner. A plain wall is unsure too, but does no harm."""
        sampling = SamplingGrid(places_of(luma), unit_of(luma), CAMERAS)
        errors = (seen_by_partners(luma, first, sampling)[:, :, 0] - luma).abs()
        misfits = box(errors * (1 - sure), PATCH)
        lost = (2 * misfits.amin(0, keepdim=True) / UNMATCHED_COST - 1).clamp(0, 1)
        near = signs.amax((2, 3), keepdim=True)
        return sampling.places, sampling.unit, near, lost.mean((2, 3), keepdim=True)

    def describe(
        self,
        pixels: Tensor,
        first: Tensor,
        sure: Tensor,
        places: Tensor,
        unit: Tensor,
        near: Tensor,
        all_luma: Tensor,
        all_first: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each camera's disparity, traits and chroma, its luma at twice the size, and the extremes
        of its disparity around each pixel."""
        high, low = extremes(first, 3)
        above, below = (squashed((each - first).abs(), 2) for each in (high, low))
        hints = torch.cat(
            [2 * sure - 1, 2 * box(sure, 5) - 1, above + below, (above - below) * near], 1
        )
        guesses = torch.cat([first, *extremes(first, EDGE_WINDOW)], 1)
        sampling = SamplingGrid(places, unit, CAMERAS)
        refined = self.edges(pixels, guesses, hints, all_luma, all_first, near, sampling)
        surface = torch.cat([refined.disparity, refined.traits, pixels[:, 1:]], 1)
        seeds = torch.cat(extremes(refined.disparity, 3), 1)
        return surface, doubled(pixels[:, :1], refined.luma_change), seeds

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
