"""Where to clip each channel, as a share of its peak, from a histogram of its magnitudes."""

from collections.abc import Callable

import torch
from torch import Tensor

from lfrt.calibration.layers import LEVELS

BINS = 1024
PERCENTILE = 0.9999
CUTS = range(128, BINS + 1, 32)


def min_max(counts: Tensor) -> Tensor:
    return torch.ones(len(counts))


def percentile(counts: Tensor) -> Tensor:
    below = counts.cumsum(1) < PERCENTILE * counts.sum(1, keepdim=True)
    return (below.sum(1) + 1) / BINS


def least_error(counts: Tensor) -> Tensor:
    """Rounding noise against clipping error."""
    centres = (torch.arange(BINS) + 0.5) / BINS
    clips = torch.tensor(CUTS) / BINS
    errors = (centres[:, None] - clips).clamp(min=0) ** 2 + (clips / LEVELS) ** 2 / 12
    return clips[(counts @ errors).argmin(1)]


def entropy(counts: Tensor) -> Tensor:
    """The least divergence between the histogram and what 8 bits keep of it."""
    divergences = []
    for cut in CUTS:
        kept = counts[:, :cut]
        level = torch.arange(cut) * (LEVELS + 1) // cut
        clipped = kept.clone()
        clipped[:, -1] += counts[:, cut:].sum(1)
        used = (clipped > 0).float()
        mass, bins = (
            torch.zeros(len(kept), LEVELS + 1).index_add_(1, level, x) for x in (kept, used)
        )
        coarse = (mass / bins.clamp(min=1))[:, level] * used + 1e-3
        p, q = (x / x.sum(1, keepdim=True) for x in (clipped, coarse))
        divergences.append(torch.xlogy(p, p / q).sum(1))
    return torch.tensor(CUTS)[torch.stack(divergences).argmin(0)] / BINS


METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "min/max": min_max,
    "percentile": percentile,
    "entropy": entropy,
    "least error": least_error,
}
