"""Networks with the traits of published code. Each must match at a size, or refuse it."""

import json
import logging
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F  # noqa: N812

import lfrt
from lfrt.export.frontend import symbolic
from lfrt.runtime.backends import tensorrt_builder as builder
from tests.support.commands import run_lfrt
from tests.support.networks import Lambda, error, lively, luma, pixels

STACK = {"layout": "stack", "views": (2, 2), "precision": "fp32", "random_weights": True}
QUICK = {"backend": "onnxruntime", "device": "cpu"}


def matches_or_refuses(module, path, sizes):
    """How many of the sizes were taken."""
    taken = 0
    for tile in (None, 24):
        try:
            engine = lfrt.load(path, tile=tile, **QUICK)
        except lfrt.Error:
            assert tile
            continue
        for size in sizes:
            views = luma(*size)
            try:
                made = engine(views)
            except lfrt.Error as refusal:
                assert "--size" in str(refusal)
                continue
            multiple = engine.manifest.description.multiple
            padded = np.pad(
                views, [(0, 0), (0, 0), *((0, -side % multiple) for side in size)], "edge"
            )
            expected = module(torch.tensor(padded).flatten(0, 1)[None]).detach().numpy()
            assert error(made.reshape(4, *size), expected[0, :, : size[0], : size[1]]) < 1e-4
            taken += not tile
    return taken


def resized(mode, corners):
    return lambda x, conv: F.interpolate(
        F.avg_pool2d(conv(x), 3, 2, 1), x.shape[2:], mode=mode, align_corners=corners
    )


def padded_to_a_grid(x, conv):
    h, w = x.shape[2:]
    y = F.pad(x, (0, -w % 4, 0, -h % 4), "replicate") if h % 4 or w % 4 else x
    return (y + F.interpolate(conv(F.avg_pool2d(y, 4)), scale_factor=4.0))[..., :h, :w]


LAYERS = st.one_of(
    st.integers(1, 70).map(lambda d: lambda x, conv: F.conv2d(x, conv.weight, None, 1, d, d)),
    st.sampled_from(["reflect", "replicate", "circular"]).map(
        lambda mode: lambda x, conv: F.conv2d(F.pad(x, [1] * 4, mode), conv.weight)
    ),
    st.sampled_from([("nearest", None), ("bilinear", False), ("bilinear", True)]).map(
        lambda how: resized(*how)
    ),
    st.integers(1, 50).map(lambda n: lambda x, conv: x + F.pad(conv(x), (n, 0))[..., : x.shape[3]]),
    st.integers(-5, 5).map(lambda n: lambda x, conv: conv(x).roll(n, 2)),
    st.integers(30, 90).map(
        lambda n: lambda x, conv: conv(x) if x.shape[3] > n else x * x.mean((2, 3), True)
    ),
    st.just(
        lambda x, conv: F.conv_transpose2d(
            F.conv2d(x, conv.weight, None, 2, 1), conv.weight, None, 2, 1, 1
        )
    ),
    st.just(padded_to_a_grid),
)


@settings(
    derandomize=True,
    max_examples=14,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(LAYERS, min_size=1, max_size=2),
    st.lists(st.tuples(st.integers(8, 140), st.integers(8, 140)), min_size=2, max_size=2),
)
def test_a_drawn_network_matches_or_is_refused(tmp_path_factory, layers, sizes):
    def forward(x, conv):
        for layer in layers:
            x = layer(x, conv).tanh()
        return x

    module, path = Lambda(forward, nn.Conv2d(4, 4, 3, padding=1)), tmp_path_factory.mktemp("drawn")
    try:
        lfrt.build(module, path, **STACK)
    except lfrt.Error:
        assert not list(path.iterdir())
        return
    matches_or_refuses(module, path, [*sizes, (128, 96)])


def writes_slices(x, conv):
    y = torch.zeros_like(x)
    y[:, 0], y[:, 1:3, 1:] = 2 * x[:, 3], conv(x)[:, :2, :-1]
    y[:, 3].add_(1)
    return x + y


@pytest.mark.parametrize(
    "forward",
    [
        writes_slices,
        lambda x, conv: F.fold(F.unfold(conv(x), 3, 2, 2).tanh(), x.shape[2:], 3, 2, 2),
        padded_to_a_grid,
        resized("bilinear", True),
        lambda x, conv: x + F.conv2d(x, conv.weight, None, 1, 40, 40),
        lambda x, conv: conv(x) if min(x.shape[2:]) > 60 else -x,
    ],
)
def test_these_match_at_every_size(tmp_path, forward):
    module = Lambda(forward, nn.Conv2d(4, 4, 3, padding=1))
    lfrt.build(module, tmp_path / "b", **STACK)
    assert matches_or_refuses(module, tmp_path / "b", [(19, 27), (64, 96), (101, 70)]) == 3


def square_only(x, conv):
    side = int(x[0, 0].numel() ** 0.5)
    return conv(x.view(1, 4, side, side))


def test_a_network_of_some_sizes_is_built_for_those_or_in_patches(tmp_path):
    module = Lambda(square_only, nn.Conv2d(4, 4, 3, padding=1))
    with pytest.raises(lfrt.Error, match=r"test_any_network.py, line \d+.*--size.*--patch"):
        lfrt.build(module, tmp_path / "any", **STACK)
    lfrt.build(module, tmp_path / "two", size=["20x20", (33, 33)], **STACK)
    assert matches_or_refuses(module, tmp_path / "two", [(20, 20), (33, 33), (34, 34)]) == 2
    assert "16x16 patches" in " ".join(
        lfrt.build(module, tmp_path / "patches", patch=16, **STACK).notes
    )
    expected = (
        module.layers[0](torch.tensor(luma(37, 50)).view(1, 4, 37, 50)).detach().view(2, 2, 37, 50)
    )
    assert error(lfrt.load(tmp_path / "patches")(luma(37, 50)), expected.numpy()) < 1e-5


class SixAxes(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.last = nn.Conv3d(3, width, 3, padding=1), nn.Conv3d(width, 3, 1)

    def forward(self, x, info=None):
        return {
            "features": x,
            "SR": x + 9 * self.last(self.first(x.flatten(2, 3) / 255).relu()).view(x.shape),
        }


def test_layout_colour_and_result_are_found_and_a_plain_file_serves_nvidias_tools(
    capsys, tmp_path, tensorrt_rtx
):
    module, file = lively(SixAxes(5)), tmp_path / "net.onnx"
    torch.save(
        {"state_dict": {f"net.{k}": v for k, v in module.state_dict().items()}},
        tmp_path / "net.ckpt",
    )
    lfrt.write(tmp_path / "scene.npy", frame := pixels(40, 56, "float32", side=3))
    model = f"{__file__}:SixAxes", "--arg", "width=5", "--weights", tmp_path / "net.ckpt"
    outcome = run_lfrt(
        capsys,
        "build",
        *model,
        "--views",
        "3:3",
        "--range",
        255,
        "-o",
        tmp_path / "b",
        "--precision",
        "fp32",
        "--onnx",
        file,
        "--check",
        tmp_path / "scene.npy",
    )
    assert "rgb from 0 to 255, as 'b c u v h w', item 'SR'" in outcome.out, outcome.err
    expected = module(torch.tensor(255 * frame).permute(4, 0, 1, 2, 3)[None])["SR"][0].permute(
        1, 2, 3, 4, 0
    )
    assert error(255 * lfrt.load(tmp_path / "b")(frame), expected.detach().numpy()) < 1e-5
    assert not run_lfrt(
        capsys,
        "verify",
        tmp_path / "b",
        "--source",
        model[0],
        *model[3:],
        "--check",
        tmp_path / "scene.npy",
    ).status

    line = (
        "run net.onnx --onnxrt --load-inputs net.inputs.json --load-outputs net.outputs.json "
        "--atol 1e-3"
    )
    subprocess.run(
        [f"{sys.prefix}/bin/polygraphy", *line.split()],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    config = builder.BuildConfig(
        {"input": [[1, 3, 3, 3, side, side] for side in (8, 64, 128)]}, "sm89"
    )
    assert builder.library(builder.RTX).build(file.read_bytes(), config)


class Disparity(nn.Conv2d):
    def __init__(self):
        super().__init__(10, 1, 3, padding=1)

    def forward(self, views, guide):
        return 40 * super().forward(torch.cat([views, guide], 1))


def test_a_second_image_goes_in_and_a_map_is_never_clipped(capsys, tmp_path):
    built = run_lfrt(capsys, "build", f"{__file__}:Disparity", "-o", tmp_path / "b", "--json")
    assert json.loads(built.out)["random_weights"]
    lfrt.write(tmp_path / "scene", pixels(20, 24, side=3))
    arguments = (
        "run",
        tmp_path / "scene",
        "--model",
        tmp_path / "b",
        "--image",
        f"guide={tmp_path}/scene/view_01_01.png",
    )
    assert "would clip" in run_lfrt(capsys, *arguments, "-o", tmp_path / "map.png").err
    run_lfrt(capsys, *arguments, "-o", tmp_path / "map.npy")
    made = np.load(tmp_path / "map.npy")
    assert (made.shape, made.dtype, np.ptp(made) > 2) == ((1, 1, 20, 24), np.float32, True)


def test_warnings_are_still_logged_after_a_trace():
    symbolic._warm_up.cache_clear()
    symbolic.trace(nn.ReLU().eval(), [torch.zeros(1)], None)
    assert logging.getLogger("lfrt").isEnabledFor(logging.WARNING)


def test_a_crash_in_pytorchs_exporter_is_one_line(monkeypatch):
    symbolic._warm_up()
    monkeypatch.setattr(
        torch.export, "export", lambda *_, **__: signal.raise_signal(signal.SIGKILL)
    )
    with pytest.raises(lfrt.Error, match="exporter crashed"):
        symbolic.trace(nn.ReLU(), [torch.zeros(1)], None)
