"""VS-LFAFE, written as the paper states it: real flips and crops on a macro-pixel image.

Zhou, Jiang, Ding and Huang, "High-Fidelity Light Field Reconstruction Method Using
View-Selective Angular Feature Extraction", IEEE Access, 2023. Equation numbers are theirs.
This is the reference of every parity test, so it is literal rather than fast.
Features are MacPIs, [N, C, H·A, W·A].
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core.grid import Grid
from lfrt.nets.descriptions import views_in_a_mosaic

ANGULAR_SLOPE = 0.1
ATTENTION_REDUCTION = 4
ROWS = 2
COLUMNS = 3


@dataclass(frozen=True)
class Config:
    """The defaults are the paper's network: 2,911,285 parameters."""

    views_in: int = 2  # A
    views_out: int = 7
    channels: int = 64  # C
    blocks: int = 2  # k0
    spatial_layers: int = 4  # k1; 0 drops the spatial branch
    angular_layers: int = 8  # k2; 0 drops the angular branch
    residual_layers: int = 2  # k3
    angular: Literal["view-selective", "single"] = "view-selective"
    attention: bool = True
    # Not in the paper: predict a residual over the bilinear blend of the inputs.
    over_blend: bool = False


ABLATIONS = {
    "model1": Config(angular_layers=0),
    "model2": Config(spatial_layers=0),
    "model3": Config(attention=False),
    "model4": Config(angular="single"),
}


def mosaic_to_macpi(mosaic: Tensor, views: int) -> Tensor:
    n, c, rows, columns = mosaic.shape
    split = mosaic.reshape(n, c, views, rows // views, views, columns // views)
    return split.permute(0, 1, 3, 2, 5, 4).reshape(n, c, rows, columns)


def macpi_to_mosaic(macpi: Tensor, views: int) -> Tensor:
    n, c, rows, columns = macpi.shape
    split = macpi.reshape(n, c, rows // views, views, columns // views, views)
    return split.permute(0, 1, 3, 2, 5, 4).reshape(n, c, rows, columns)


def spatial_conv(inputs: int, config: Config) -> nn.Conv2d:
    """A 3x3 whose dilation keeps it inside one view."""
    return nn.Conv2d(inputs, config.channels, 3, padding=config.views_in, dilation=config.views_in)


class SpatialExtractor(nn.Sequential):
    """SFE: 3x3, PReLU, 3x3."""

    def __init__(self, config: Config) -> None:
        c = config.channels
        super().__init__(spatial_conv(c, config), nn.PReLU(), spatial_conv(c, config))


class Cascade(nn.Module):
    """Layers in a row, with every layer's output concatenated and fused by a 1x1 (eq. 1)."""

    def __init__(self, layers: list[nn.Module], channels: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.fuse = nn.Conv2d(len(layers) * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        stages = []
        for layer in self.layers:
            x = layer(x)
            stages.append(x)
        fused: Tensor = self.fuse(torch.cat(stages, 1))
        return fused


class SpatialBranch(nn.Module):
    """LF-SFE: two groups of extractors and a residual connection."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        groups = [[SpatialExtractor(config) for _ in range(config.spatial_layers)] for _ in (1, 2)]
        self.groups = nn.Sequential(*(Cascade([*group], config.channels) for group in groups))

    def forward(self, x: Tensor) -> Tensor:
        extracted: Tensor = self.groups(x)
        return extracted + x


class ViewSelective(nn.Module):
    """VS-LFAFE: one 2x2 stride-A convolution anchored at each of the A² views (eq. 4 to 7)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.views = a = config.views_in
        c = config.channels
        self.left_up = nn.Conv2d(c, c, 2, stride=a)
        self.left_bottom = nn.Conv2d(c, c, 2, stride=a)
        self.left_right = nn.Conv2d(c, c, 2, stride=a)
        self.right_bottom = nn.Conv2d(c, c, 2, stride=a)

    def forward(self, x: Tensor) -> Tensor:
        crops = range(self.views - 1)
        features = [self.left_up(x[:, :, i:, j:]) for i in crops for j in crops]
        features += [self.left_bottom(x[:, :, :, j:].flip(ROWS)).flip(ROWS) for j in crops]
        features += [self.left_right(x[:, :, i:, :].flip(COLUMNS)).flip(COLUMNS) for i in crops]
        features += [self.right_bottom(x.flip(ROWS, COLUMNS)).flip(ROWS, COLUMNS)]
        expanded = functional.leaky_relu(torch.cat(features, 1), ANGULAR_SLOPE)  # [N, A²C, H, W]
        return functional.pixel_shuffle(expanded, self.views)


class SinglePattern(nn.Sequential):
    """Sin-LFAFE: one A x A convolution, whose smaller result is then upsampled."""

    def __init__(self, config: Config) -> None:
        a = config.views_in
        c = config.channels
        super().__init__(
            nn.Conv2d(c, c, a, stride=a),
            nn.LeakyReLU(ANGULAR_SLOPE),
            nn.Conv2d(c, a * a * c, 1),
            nn.PixelShuffle(a),
        )


class AttentionResidual(nn.Module):
    """k3 residual blocks, then channel attention over the whole MacPI, around a skip."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        c = config.channels
        narrow = max(1, config.channels // ATTENTION_REDUCTION)
        self.layers = nn.ModuleList(SpatialExtractor(config) for _ in range(config.residual_layers))
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(c, narrow, 1),
            nn.ReLU(),
            nn.Conv2d(narrow, c, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = features + layer(features)
        attended: Tensor = features * self.gate(features)
        return attended + x


class Block(nn.Module):
    """SA-FEB: a spatial and an angular branch, fused under attention (eq. 8)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        c = config.channels
        self.branches = nn.ModuleDict()
        if config.spatial_layers:
            self.branches["spatial"] = SpatialBranch(config)
        if config.angular_layers:
            kind = ViewSelective if config.angular == "view-selective" else SinglePattern
            layers: list[nn.Module] = [kind(config) for _ in range(config.angular_layers)]
            self.branches["angular"] = Cascade(layers, c)
        self.fuse = nn.Conv2d(len(self.branches) * c, c, 1)
        self.attention = AttentionResidual(config) if config.attention else nn.Conv2d(c, c, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = torch.cat([branch(x) for branch in self.branches.values()], 1)
        fused: Tensor = self.attention(self.fuse(features))
        return fused


class VSLFAFE(nn.Module):
    """Luma mosaic [N, 1, A·H, A·W] to luma mosaic [N, 1, OUT·H, OUT·W]."""

    blend: Tensor

    def __init__(self, config: Config = Config()) -> None:
        super().__init__()
        self.config = config
        self.description = views_in_a_mosaic(config.views_in, config.views_out)
        a = config.views_in
        out = config.views_out
        c = config.channels
        self.shallow = spatial_conv(1, config)
        self.body = Cascade([Block(config) for _ in range(config.blocks)], c)
        self.upsample = nn.Sequential(  # eq. 2
            nn.Conv2d(c, c, a, stride=a), nn.Conv2d(c, out * out * c, 1), nn.PixelShuffle(out)
        )
        self.reconstruct = nn.Conv2d(c, 1, 1)
        if config.over_blend:
            self.register_buffer(
                "blend", torch.from_numpy(Grid.of(a, out).blend_weights()).view(-1, 1, a, a)
            )

    def forward(self, mosaic: Tensor) -> Tensor:
        a = self.config.views_in
        out = self.config.views_out
        macpi = mosaic_to_macpi(mosaic, a)
        dense = self.reconstruct(self.upsample(self.body(self.shallow(macpi))))
        if self.config.over_blend:
            blended = functional.conv2d(macpi, self.blend, stride=a)
            dense = dense + functional.pixel_shuffle(blended, out)
        return macpi_to_mosaic(dense, out)
