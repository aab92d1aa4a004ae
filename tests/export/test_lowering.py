import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import lfrt
from lfrt.export.frontend.tracing.decompositions import FOLD
from lfrt.export.frontend.tracing.patterns import RULES
from lfrt.export.frontend.tracing.resampling import BICUBIC, SLIDING_MEAN
from lfrt.export.frontend.tracing.trace import trace
from lfrt.nets.lfttsr.blending import across_views
from tests.support.networks import Lambda, built, error, luma

SEARCH, TRANSFER, SHUFFLES, GRIDS = RULES


def published_search(x, normalise=True):
    """As the TTSR authors spell it."""
    queries, keys = F.unfold(x[:2], (3, 3), padding=1), F.unfold(x[2:4], (3, 3), padding=1)
    keys = keys.permute(0, 2, 1)
    if normalise:
        queries, keys = F.normalize(queries, dim=1), F.normalize(keys, dim=2)
    return torch.max(torch.bmm(keys, queries), dim=1)


def transferred(x, stride, kernel=3):
    layout = {"kernel_size": kernel * stride, "padding": kernel // 2 * stride, "stride": stride}
    patches = F.unfold(x[:2], **layout)
    match = (x[2:4, 0, ::stride, ::stride].flatten(1) * patches.shape[2]).long()
    chosen = torch.gather(patches, 2, match.view(2, 1, -1).expand(-1, patches.shape[1], -1))
    return F.fold(chosen, x.shape[2:], **layout)


def folded(x, kernel, **layout):
    return F.fold(F.unfold(x, kernel, **layout).square(), x.shape[2:], kernel, **layout)


CASES = {
    "search": (lambda x: torch.cat([each.float() for each in published_search(x)]), [SEARCH]),
    "search with no norms": (lambda x: published_search(x, normalise=False)[0], []),
    **{f"transfer at {s}": (lambda x, s=s: transferred(x, s), [FOLD, TRANSFER]) for s in (1, 2, 4)},
    "transfer of 5x5 cells": (lambda x: transferred(x, 1, kernel=5), [FOLD]),
    "fold": (lambda x: folded(x, 6, padding=1, stride=3), [FOLD]),
    "fold off the stride": (lambda x: folded(x, 3, stride=2), []),
    "dilated fold": (lambda x: folded(x, 3, dilation=2), []),
    "bicubic": (lambda x: F.interpolate(x, scale_factor=3, mode="bicubic"), [BICUBIC]),
    "bicubic to a size": (lambda x: F.interpolate(x, (16, 24), mode="bicubic"), [BICUBIC]),
    "bicubic by corners": (lambda x: F.interpolate(x, None, 2, "bicubic", True), []),
    "uneven bicubic": (lambda x: F.interpolate(x, (16, 36), mode="bicubic"), []),
    "sliding mean": (lambda x: F.avg_pool2d(x, 3, 1, 1), [SLIDING_MEAN]),
    "mean without padding's zeros": (lambda x: F.avg_pool2d(x, 3, 1, 1, False, False), []),
    "strided mean": (lambda x: F.avg_pool2d(x, 3, 2, 1), []),
    "shuffles": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), [SHUFFLES]),
    "unequal shuffles": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 4), []),
    "grids": (lambda x, conv: across_views(conv, x), [GRIDS] * 2),
    "another reshape": (lambda x, conv: conv(x.reshape(-1, 4, 7, 7)), []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_rule_fires_and_is_equivalent_and_leaves_near_misses(case):
    function, rules = CASES[case]
    layers = [nn.Conv2d(4, 4, 3, padding=1)] if "conv" in function.__code__.co_varnames else []
    network = Lambda(function, *layers)
    other = torch.rand(49, 4, 8, 12, generator=torch.Generator().manual_seed(1))
    traced = trace(network, network, [other.shape])
    with torch.no_grad():
        assert list(traced.fired.elements()) == rules
        torch.testing.assert_close(traced(other)[0], network(other), atol=1e-5, rtol=1e-5)


def test_a_users_fold_and_bicubic_are_lowered_and_still_tile(tmp_path):
    def forward(x, conv):
        sums = F.fold(F.unfold(conv(x), 3, padding=1).tanh(), x.shape[2:], 3, padding=1)
        return F.interpolate(x + sums * torch.tensor(0.1), scale_factor=2, mode="bicubic")

    network = Lambda(forward, nn.Conv2d(4, 4, 3, padding=1))
    made = built(network, tmp_path / "b", layout="stack", views_out=2, scale=2)
    assert {FOLD, BICUBIC} <= made.built.manifest.rewrites.keys()
    stage = (made.path / "fp32_stage0.onnx").read_bytes()
    assert b"Col2Im" not in stage
    assert b"Resize" not in stage
    with lfrt.load(made.path, precision="fp32", tile=9) as engine:
        assert error(engine(luma(31, 38)), made.source(luma(31, 38))) < 1e-5
