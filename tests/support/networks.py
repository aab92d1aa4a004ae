"""Small networks, and bundles of them."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from lfrt.export.build import Built, Options, build_source
from lfrt.export.frontend.sources import Source
from lfrt.model import Description
from lfrt.nets.vslfafe.network import VSLFAFE, Config

TINY = Config(channels=4, blocks=2, spatial_layers=1, angular_layers=2, residual_layers=1)


class Result(NamedTuple):
    path: Path
    source: Source
    built: Built


def lively(network, seed=0):
    """With default weights the signal fades, and a wrong inner layer would go unseen."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in network.parameters():
            spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
            parameter.normal_(0, spread, generator=generator)
    return network.eval()


def tiny_vslfafe(seed=0, **changes):
    return lively(VSLFAFE(replace(TINY, **changes)), seed)


class Lambda(nn.Module):
    """`forward(x, *layers)` as a module."""

    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)
        lively(self)

    def forward(self, x):
        return self.function(x, *self.layers)


def source_of(network, layout="mosaic", views_in=2, views_out=7, scale=1):
    return Source("network", network, Description.of(layout, (views_in, views_out), scale))


def built(network, path, options=Options(max_loss=3), **geometry):  # noqa: B008
    source = source_of(network, **geometry)
    result = build_source(source, path, options)
    description = result.manifest.description.of_the_module
    return Result(path, replace(source, description=description), result)


def luma(height, width, side=2, seed=0):
    """Noise on a ramp, so that each tile has its own mean."""
    noise = np.random.default_rng(seed).random((side, side, height, width), np.float32)
    return (noise + np.linspace(0, 1, height * width, dtype=np.float32).reshape(height, width)) / 2


def pixels(height, width, dtype="uint8", channels=3, side=2, seed=0):
    noise = np.random.default_rng(seed).random((side, side, height, width, channels))
    white = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
    return (noise * white).astype(dtype)


def error(result, reference):
    assert result.shape == reference.shape
    return np.abs(result - reference).max() / np.ptp(reference)
