"""Networks with the traits of published code. Each must match at a size, or refuse it."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F  # noqa: N812

import lfrt
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.backends.table import ON_CPU
from tests.support.commands import run_lfrt
from tests.support.drawing import drawn
from tests.support.networks import Lambda, error, lively, luma, pixels

STACK = {"layout": "stack", "views": (2, 2), "precision": "fp32", "random_weights": True}


def matches_or_refuses(module, path, sizes, backend="onnxruntime", tolerance=1e-4):
    """How many of the sizes were taken."""
    taken = 0
    for tile in (None, 24 if max(map(max, sizes)) < 200 else 500):
        try:
            engine = lfrt.load(path, tile=tile, backend=backend, device="cpu", compile=False)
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
            assert error(made.reshape(4, *size), expected[0, :, : size[0], : size[1]]) < tolerance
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


def columns(x):
    return torch.arange(x.shape[3])


def back_to_size(y, x, mode="bilinear"):
    return F.interpolate(y, x.shape[2:], mode=mode)


def warped(x, conv):
    h, w = x.shape[2:]
    across, down = (torch.arange(0.5 / n, 1, 1 / n) * 2 - 1 for n in (w, h))
    grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)[None]
    flow = conv(x)[:, :2].tanh().permute(0, 2, 3, 1) / torch.tensor([w, h])
    return F.grid_sample(x, grid + flow, padding_mode="border", align_corners=False)


def pooled(pool, kernel, stride, ceil):
    return lambda x, conv: back_to_size(
        pool(conv(x), kernel, stride, kernel // 2, ceil_mode=ceil), x
    )


def scaled(mode, scale, antialias):
    options = {"mode": mode, "antialias": antialias and mode.startswith("bi")}
    return lambda x, conv: back_to_size(conv(F.interpolate(x, scale_factor=scale, **options)), x)


POINTWISE = (
    "abs celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu "
    "sigmoid silu softplus softshrink softsign tanhshrink cos erf exp expm1 sin square"
).split()
MODES = st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic", "area"])
AXES = st.sampled_from([1, 2, 3, (2, 3)])
LAYERS = {
    "pointwise": st.sampled_from(POINTWISE).map(
        lambda name: lambda x, conv: (getattr(F, name, None) or getattr(torch, name))(conv(x))
    ),
    "dilated": st.integers(1, 400).map(
        lambda d: lambda x, conv: F.conv2d(x, conv.weight, None, 1, d, d)
    ),
    "padded": st.sampled_from(["reflect", "replicate", "circular"]).map(
        lambda mode: lambda x, conv: F.conv2d(F.pad(x, [1] * 4, mode), conv.weight)
    ),
    "transposed": st.just(
        lambda x, conv: F.conv_transpose2d(
            F.conv2d(x, conv.weight, None, 2, 1), conv.weight.flip(0), None, 2, 1, 1
        )
    ),
    "pooled": st.builds(
        pooled,
        st.sampled_from([F.avg_pool2d, F.max_pool2d]),
        st.integers(2, 5),
        st.integers(1, 4),
        st.booleans(),
    ),
    "adaptive": st.integers(1, 5).map(
        lambda n: lambda x, conv: back_to_size(F.adaptive_avg_pool2d(x, (n, x.shape[3] // n)), x)
    ),
    "resized": st.sampled_from([("nearest", None), ("bilinear", False), ("bicubic", True)]).map(
        lambda how: resized(*how)
    ),
    "scaled": st.builds(scaled, MODES, st.sampled_from([0.3, 0.5, 0.7, 1.5, 3.0]), st.booleans()),
    "shifted": st.integers(1, 600).map(
        lambda n: lambda x, conv: x + F.pad(conv(x), (n, 0))[..., : x.shape[3]]
    ),
    "rolled": st.integers(-5, 5).map(lambda n: lambda x, conv: conv(x).roll(n, 2)),
    "indexed": st.integers(1, 700).map(lambda n: lambda x, conv: x[..., columns(x).clamp(max=n)]),
    "masked": st.floats(0.1, 0.9).map(
        lambda share: lambda x, conv: x * (columns(x) >= share * x.shape[3])
    ),
    "dithered": st.integers(2, 50).map(
        lambda n: lambda x, conv: x + columns(x) * 9973 // 7 % n / n
    ),
    "rounded": st.floats(0.1, 0.9).map(
        lambda share: (
            lambda x, conv: torch.cat([x[..., int(share * x.shape[3]) :], x], 3)[..., : x.shape[3]]
        )
    ),
    "reduced": st.builds(
        lambda reduce, axes: lambda x, conv: x - reduce(conv(x), axes, keepdim=True),
        st.sampled_from([torch.mean, torch.amax, torch.amin, torch.std, torch.var]),
        AXES,
    ),
    "normalised": st.sampled_from(
        [F.instance_norm, F.normalize, lambda x: F.group_norm(x, 2), lambda x: x.softmax(3)]
    ).map(lambda norm: lambda x, conv: norm(conv(x))),
    "branched": st.integers(30, 3000).map(
        lambda n: lambda x, conv: conv(x) if int(x.shape[3]) > n else x * x.mean((2, 3), True)
    ),
    "to a grid": st.just(padded_to_a_grid),
    "warped": st.just(warped),
}
SIDES = st.one_of(st.integers(8, 140), st.integers(141, 4099))


def check_drawn(folder, layers, sides):
    def forward(x, conv):
        for layer in layers:
            x = layer(x, conv).tanh()
        return x

    module = Lambda(forward, nn.Conv2d(4, 4, 3, padding=1))
    try:
        lfrt.build(module, folder, **STACK)
    except lfrt.Error as refusal:
        assert len(layers) > 1, refusal
        return
    sizes = [(12, sides[0]), (sides[1], 10), (10, 4099)]
    for backend in ON_CPU:
        assert matches_or_refuses(module, folder, sizes, backend, 1e-3) or len(layers) > 1


@pytest.mark.parametrize("kind", LAYERS)
@drawn(2)
@given(data=st.data())
def test_each_kind_of_operator_builds_for_any_size(tmp_path_factory, kind, data):
    layer, sides = data.draw(LAYERS[kind]), data.draw(st.tuples(SIDES, SIDES))
    check_drawn(tmp_path_factory.mktemp("drawn"), [layer], sides)


@pytest.mark.slow
@drawn(150)
@given(st.lists(st.one_of(*LAYERS.values()), min_size=1, max_size=3), st.tuples(SIDES, SIDES))
def test_a_drawn_network_matches_or_is_refused(tmp_path_factory, layers, sides):
    check_drawn(tmp_path_factory.mktemp("drawn"), layers, sides)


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
    mirrored = torch.tensor(np.pad(luma(37, 50), [(0, 0), (0, 0), (1, 1), (1, 1)], "symmetric"))
    expected = module.layers[0](mirrored.view(1, 4, 39, 52))[..., 1:-1, 1:-1].detach().numpy()
    assert (
        error(lfrt.load(tmp_path / "patches")(luma(37, 50)), expected.reshape(2, 2, 37, 50)) < 1e-5
    )


class SixAxes(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.last = nn.Conv3d(3, width, 3, padding=1), nn.Conv3d(width, 3, 1)

    def forward(self, x, info=None):
        return {
            "features": x,
            "SR": x + 9 * self.last(self.first(x.flatten(2, 3) / 255).relu()).view(x.shape),
        }


def test_colour_and_result_are_found_and_a_plain_file_serves_nvidias_tools(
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
        "--layout",
        "b c u v h w",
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

    [line] = re.findall("polygraphy (.*)", outcome.out)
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


class KeepsState(nn.Module):
    """A hook writes to the module itself, a ramp is cached, and a weight is normalised anew."""

    def __init__(self):
        super().__init__()
        with pytest.warns(FutureWarning):
            self.conv = nn.utils.weight_norm(nn.Conv2d(4, 4, 3, padding=1))
        self.kept, self.ramp = {}, None
        self.conv.register_forward_hook(self.keep)

    def keep(self, module, given, made):
        self.gain, self.kept["early"] = made.mean((2, 3), True).sigmoid(), made

    def forward(self, x):
        if self.ramp is None or len(self.ramp) != x.shape[3]:
            self.ramp = torch.linspace(0, 1, x.shape[3])
        return self.conv(x * self.ramp) * self.gain + self.kept["early"]


def test_the_users_own_module_is_traced_and_left_as_it_was(tmp_path):
    module = KeepsState().double().train()
    lfrt.build(module, tmp_path / "b", **STACK)
    assert (module.training, module.ramp, module.kept) == (True, None, {})
    assert module.conv.weight_v.dtype == torch.float64
    assert matches_or_refuses(module.float(), tmp_path / "b", [(19, 27), (30, 8)]) == 2


def test_a_module_that_remembers_frames_is_refused(tmp_path):
    def forward(x):
        module.last = x + getattr(module, "last", 0)
        return module.last

    with pytest.raises(lfrt.Error, match="state that it keeps"):
        lfrt.build(module := Lambda(forward), tmp_path / "b", **STACK)


def test_a_running_sum_over_pixels_needs_a_size(tmp_path):
    module = Lambda(lambda x: x.double().cumsum(2).cumsum(3).float() / 999)
    with pytest.raises(lfrt.Error, match=r"running sum at test_any_network.py.*--size"):
        lfrt.build(module, tmp_path / "b", **STACK)


def test_a_named_size_touches_no_other(tmp_path):
    def forward(x):
        seen.add(tuple(x.shape[2:]))
        theta = torch.tensor([[[1, 0, 0.01], [0, 1, 0]]])
        return F.grid_sample(x, F.affine_grid(theta, x.size(), False), align_corners=False)

    seen = set()
    lfrt.build(Lambda(forward), tmp_path / "b", size=(16, 20), **STACK)
    assert seen == {(16, 20)}


def test_a_sum_over_the_frame_stays_in_fp32(tmp_path):
    def forward(x, first, last):
        y = 3 * first(x)
        norm = y.square().sum((2, 3), keepdim=True).sqrt()
        return last(y * norm / norm.mean(1, keepdim=True))

    module = Lambda(forward, nn.Conv2d(4, 8, 1), nn.Conv2d(8, 4, 1))
    lfrt.build(module, tmp_path / "b", **STACK | {"precision": "fp16"})
    with lfrt.load(tmp_path / "b", backend="torch", device="cpu", compile=False) as engine:
        assert np.isfinite(engine(luma(300, 300))).all()


def test_a_back_end_that_is_wrong_in_fp32_is_passed_over(tiny, monkeypatch, caplog):
    monkeypatch.setattr("lfrt.runtime.backends.openvino.OpenVino._run", lambda *_: None)
    with lfrt.load(tiny.path, device="cpu", precision="fp32") as engine:
        assert engine.backend != "openvino"
    assert "does not reproduce PyTorch" in caplog.text


def test_norms_run_on_each_back_end(tmp_path):
    def norms(x, conv):
        return F.normalize(conv(x)) + F.normalize(x, p=1) + x.log_softmax(1)

    check_drawn(tmp_path, [norms], (40, 50))


def test_a_branch_on_a_fraction_of_a_side_is_kept(tmp_path):
    def branched(x, conv):
        return conv(x) if x.shape[3] * 0.7 > 100 else x - conv(x)

    check_drawn(tmp_path, [branched], (142, 143))
