"""Running sums over what each layer reads. Their size does not depend on the amount of data."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.calibration.layers import QuantisableConv
from lfrt.calibration.ranges import BINS
from lfrt.calibration.simulator import Inputs, Simulator

SAMPLED_PIXELS = 2048  # of each frame, for the second moments


@dataclass
class Statistics:
    peaks: dict[str, Tensor] = field(default_factory=dict)  # for each tensor and channel
    counts: dict[str, Tensor] = field(default_factory=dict)  # of magnitudes up to the peak
    moments: dict[QuantisableConv, Tensor] = field(
        default_factory=dict
    )  # of each group's input patches
    unclipped: dict[str, Tensor] = field(default_factory=dict)  # the peaks on the extreme frames


@torch.no_grad()
def observe(
    simulator: Simulator, frames: Sequence[Inputs], extremes: Sequence[Inputs] = ()
) -> Statistics:
    found = Statistics()

    def note_peaks(layer: QuantisableConv, x: Tensor) -> Tensor:
        peaks = x.abs().amax((0, 2, 3)).clamp(min=1e-6)
        found.peaks[layer.source] = peaks.maximum(found.peaks.get(layer.source, peaks))
        result = layer.in_float(x)
        layer.result_peaks = layer.result_peaks.maximum(result.abs().amax((0, 2, 3)))
        return result

    def note_spread(layer: QuantisableConv, x: Tensor) -> Tensor:
        channels = x.shape[1]
        bins = (
            (x.abs() * (BINS / found.peaks[layer.source])[:, None, None]).int().clamp(max=BINS - 1)
        )
        bins += BINS * torch.arange(channels, dtype=torch.int32)[:, None, None]
        counts = bins.permute(0, 2, 3, 1).flatten().bincount(minlength=BINS * channels)
        found.counts[layer.source] = counts.view(-1, BINS).float() + found.counts.get(
            layer.source, 0
        )
        patches = _some_patches(layer, x)
        found.moments[layer] = patches.mT @ patches + found.moments.get(layer, 0)
        return layer.in_float(x)

    for frame in extremes:
        simulator.run(frame, note_peaks)
    found.unclipped = found.peaks
    found.peaks = {}
    for note in (note_peaks, note_spread):
        for frame in frames:
            simulator.run(frame, note)
    return found


def _some_patches(layer: QuantisableConv, x: Tensor) -> Tensor:
    """(groups, pixels, inputs·taps), in the order of the flattened weights."""
    (rows, columns) = layer.weight.shape[2:]
    (down, across) = layer.dilations
    extent = (rows - 1) * down + 1, (columns - 1) * across + 1
    padded = functional.pad(x, (0, extent[1] - 1, 0, extent[0] - 1))
    windows = padded.unfold(2, extent[0], 1).unfold(3, extent[1], 1)[..., ::down, ::across]
    n, y, z = (torch.randint(x.shape[axis], [SAMPLED_PIXELS]) for axis in (0, 2, 3))
    return windows[n, :, y, z].reshape(SAMPLED_PIXELS, layer.groups, -1).transpose(0, 1)
