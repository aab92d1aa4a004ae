"""4x spatial super-resolution of 7x7 views, after Shabbir, Alam and Mukati.

AHQRG makes a sharp central view, TTSR transfers its texture to each view in turn, and LFREFINE
makes the views agree. Views are (49, planes, H, W), in YCbCr or luma.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core import colour
from lfrt.model import DENSE, VIEWS, Description, Part
from lfrt.nets.autocast import in_float32
from lfrt.nets.lfttsr.blending import AHQRG, LFREFINE, SIDE
from lfrt.nets.lfttsr.packed import PackedAHQRG, PackedLFREFINE, PackedTTSR
from lfrt.nets.lfttsr.resizing import SCALE, Bicubic
from lfrt.nets.lfttsr.ttsr import TTSR

# A view in the corner is three steps from the reference: up to 9 large pixels, or 2¼ small ones.
PACKED_RADIUS = 2
RESIZE_REACH = 2


@dataclass(frozen=True)
class Config:
    """The defaults are the full size. Each triple is for AHQRG, TTSR and LFREFINE."""

    channels: tuple[int, int, int] = (64, 64, 64)
    filters: tuple[int, int] = (4, 4)  # of AHQRG and LFREFINE
    blocks: tuple[int, ...] = (16, 16, 8, 4)  # of TTSR
    packed: bool = False
    radius: int | None = None  # of the search, in small pixels; None searches everywhere

    views_in = views_out = SIDE

    @property
    def planes(self) -> int:
        return 1 if self.packed else 3


class LFTTSR(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        (first, second, third) = config.channels
        self.ahqrg = (PackedAHQRG if config.packed else AHQRG)(first, config.filters[0])
        self.ttsr = (
            PackedTTSR(second, config.blocks[0], config.radius)
            if config.packed
            else TTSR(second, config.blocks, config.radius)
        )
        self.lfrefine = (PackedLFREFINE if config.packed else LFREFINE)(third, config.filters[1])
        self.bicubic = Bicubic(config.planes)

    def zero_residuals(self) -> None:
        """A stage that predicts a residual then passes its input on, which is how it starts."""
        for name, parameter in self.named_parameters():
            if any(last in name for last in (".head.", ".collapse.4.", ".lf_res_conv.4.")):
                nn.init.zeros_(parameter)

    def searching(self, radius: int | None) -> "LFTTSR":
        """The same weights with another search."""
        other = LFTTSR(replace(self.config, radius=radius))
        other.load_state_dict(self.state_dict())
        return other.eval()

    @property
    def description(self) -> Description:
        """A search's indices hide its reach from the graph, so each part states its own."""
        radius = self.config.radius
        patches = RESIZE_REACH + self.ttsr.feature_reach + 1
        own = None if radius is None else max(patches, radius) + 1 + self.ttsr.body_reach
        shared = RESIZE_REACH + patches + (radius or 0)
        parts = (
            Part("reference", (VIEWS,), ("reference",), self.ahqrg.reach),
            Part(
                "draft", (VIEWS, "reference"), ("drafts",), own, per_view=True, shared_reach=shared
            ),
            Part("refined", ("drafts",), (DENSE,), self.lfrefine.reach),
        )
        plain = Description.of(
            "batch", (SIDE, SIDE), SCALE, "luma" if self.config.packed else "ycbcr"
        )
        search = {"search": "global" if radius is None else str(radius)}
        return replace(
            plain, parts=parts, scales_with_exposure=True, preview="drafts", arguments=search
        )

    def forward(self, views: Tensor) -> Tensor:
        reference = self.reference(views)
        return self.refined(torch.cat([self.draft(view, reference) for view in views.split(1)]))

    def reference(self, views: Tensor) -> Tensor:
        if self.config.packed:
            return self.ahqrg.forward(views)
        return _from_rgb(self.ahqrg(_to_rgb(views)))

    def draft(self, views: Tensor, reference: Tensor) -> Tensor:
        """Any of the views, as TTSR alone enlarges them."""
        if not self.config.packed:
            views = 2 * _to_rgb(views) - 1
            reference = 2 * _to_rgb(reference).clamp(0, 1) - 1
        key = self.bicubic.enlarge(self.bicubic.shrink(reference))
        drafts: Tensor = self.ttsr(views, self.bicubic.enlarge(views), key, reference)
        return drafts if self.config.packed else _from_rgb((drafts + 1) / 2)

    def refined(self, drafts: Tensor) -> Tensor:
        if self.config.packed:
            return self.lfrefine.forward(drafts)
        return torch.cat([self.lfrefine(drafts[:, :1]), drafts[:, 1:]], 1)


def _to_rgb(planes: Tensor) -> Tensor:
    matrix = np.linalg.inv(colour.RGB_TO_YCBCR)
    return _mixed(planes, matrix, -matrix @ colour.YCBCR_OFFSET)


def _from_rgb(rgb: Tensor) -> Tensor:
    return _mixed(rgb, colour.RGB_TO_YCBCR, colour.YCBCR_OFFSET)


def _mixed(x: Tensor, matrix: NDArray[Any], offset: NDArray[Any]) -> Tensor:
    with in_float32(x):
        weight, bias = (torch.tensor(a.tolist(), device=x.device) for a in (matrix, offset))
        return functional.conv2d(x.float(), weight[..., None, None], bias)
