import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.errors import Error
from lfrt.core.scenes.generator import generate
from lfrt.export.build import Options, build_source
from lfrt.export.frontend.hints import Hints
from lfrt.runtime.bundle.folder import open_bundle, shipped_names
from tests.support import foreign_vslfafe
from tests.support.networks import Lambda, built, error, lively, luma, pixels


def assert_runs_like_its_source(path, source, sizes=((13, 22), (35, 18)), tiles=(None, 5)):
    for tile in tiles:
        with lfrt.load(path, backend="onnxruntime", device="cpu", tile=tile) as engine:
            for size in sizes:
                views = luma(*size, source.description.views_in)
                assert error(engine(views), source(views)) < 1e-5


def test_a_bundle_holds_what_the_runtime_needs_and_no_path_of_this_machine(tiny):
    manifest = open_bundle(tiny.path).manifest
    assert [stage.reach for stage in manifest.stages] == [7, 6, 0]
    assert (manifest.colour, manifest.precisions[:2]) == ("bt601-studio", ["fp32", "fp16"])
    assert {path.suffix for path in tiny.path.iterdir()} == {".json", ".onnx", ".npy", ".png"}
    assert not any(b"vslfafe.py" in path.read_bytes() for path in tiny.path.iterdir())
    report = json.loads((tiny.path / "parity.json").read_text())
    assert {"black", "saturated"} < {check["case"].split(",")[0] for check in report["fp16"]}


@pytest.mark.parametrize("name", ["Net", "parallel"])
def test_someone_elses_file_with_data_parallel_weights(tmp_path, name):
    network = lively(foreign_vslfafe.Net())
    torch.save({"state_dict": nn.DataParallel(network).state_dict()}, tmp_path / "net.pth")
    source = open_source(Spec(f"{foreign_vslfafe.__file__}:{name}", tmp_path / "net.pth"))
    torch.testing.assert_close(source.network.state_dict(), network.state_dict())
    build_source(source, tmp_path / "bundle", Options("fp32"))
    assert_runs_like_its_source(tmp_path / "bundle", source)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_onnx_file_comes_to_take_any_size(tmp_path, dynamic):
    network = lively(foreign_vslfafe.Net())
    example = (torch.rand(1, 1, 24, 24),)
    axes = {"x": {2: "rows", 3: "columns"}} if dynamic else None
    torch.onnx.export(
        network,
        example,
        tmp_path / "net.onnx",
        dynamo=False,
        opset_version=17,
        input_names=["x"],
        dynamic_axes=axes,
    )
    build_source(
        open_source(Spec(str(tmp_path / "net.onnx"))), tmp_path / "bundle", Options("fp32")
    )
    reference = open_source(Spec("tests.support.foreign_vslfafe:Net"))
    reference.network.load_state_dict(network.state_dict())
    assert_runs_like_its_source(tmp_path / "bundle", reference)


def test_spatial_enlargement(tmp_path):
    def forward(x, conv):
        views = x.transpose(0, 1)
        return (
            F.pixel_shuffle(conv(views), 3) + F.interpolate(views, scale_factor=3, mode="bicubic")
        ).transpose(0, 1)

    network = Lambda(forward, nn.Conv2d(1, 9, 3, padding=1))
    made = built(network, tmp_path / "b", layout="stack", views_in=3, views_out=3, scale=3)
    assert_runs_like_its_source(made.path, made.source)
    frame = pixels(19, 23, side=3)
    with (
        lfrt.load(made.path, precision="fp32") as whole,
        lfrt.load(made.path, precision="fp32", tile=4) as tiled,
    ):
        assert whole(frame).shape == (3, 3, 57, 69, 3)
        assert np.abs(whole(frame).astype(int) - tiled(frame)).max() <= 1


def test_a_network_that_needs_even_sides_takes_odd_ones(tmp_path):
    def forward(x, conv):
        return F.pixel_shuffle(conv(F.pixel_unshuffle(x, 2)), 2)

    made = built(Lambda(forward, nn.Conv2d(16, 196, 3, padding=1)), tmp_path / "b", layout="stack")
    assert (made.built.manifest.description.multiple, made.built.manifest.stride) == (2, 2)
    assert_runs_like_its_source(made.path, made.source, sizes=((1, 1), (37, 43), (30, 31)))


def test_a_clamped_warp_is_tiled_and_a_free_one_is_not(tmp_path):
    def warp(limit):
        def forward(x, conv):
            y, across = ((2 * torch.arange(n) + 1) / n - 1 for n in x.shape[2:])
            grid = torch.stack(torch.broadcast_tensors(across, y[:, None]), 2)
            shift = conv(x) if limit is None else (9 * conv(x)).clamp(-limit, limit)
            moved = grid + shift.permute(0, 2, 3, 1) * torch.tensor([2.0, 0]) / x.shape[3]
            return F.grid_sample(x, moved, align_corners=False)

        network = Lambda(forward, nn.Conv2d(4, 1, 1))
        return built(network, tmp_path / str(limit), Options("fp32"), layout="stack", views_out=2)

    assert warp(4.5).built.manifest.stages[0].reach == 5
    assert not warp(None).built.manifest.tileable


def test_a_network_that_knows_where_a_pixel_is_runs_whole(tmp_path):
    network = Lambda(lambda x: x + torch.arange(x.shape[3]) / 50)
    made = built(network, tmp_path / "b", layout="stack", views_out=2)
    assert "whole frame, because its Add at test_build.py, line" in " ".join(made.built.notes)
    assert_runs_like_its_source(made.path, made.source, tiles=[None])
    with pytest.raises(Error, match="cannot be tiled"):
        lfrt.load(made.path, tile=8)
    with pytest.raises(Error, match=r"dB of the whole frame.*--accept-tiling-error"):
        lfrt.load(made.path, memory_limit="100KB")(luma(200, 200))


def overflowing(gain):
    network = Lambda(
        lambda x, a, b, c: c(b(a(x).relu()).relu()), *(nn.Conv2d(4, n, 1) for n in (4, 4, 49))
    )
    for layer, weight in zip(network.layers, (1, gain, 1 / (64 * gain)), strict=True):
        layer.weight.data.fill_(weight)
        layer.bias.data.zero_()
    return network


def test_a_layer_that_would_overflow_stays_in_fp32(tmp_path):
    made = built(overflowing(9000), tmp_path / "b", Options("fp16"), layout="stack")
    assert "stay in FP32: layers.1, " in " ".join(made.built.notes)
    white = np.ones((2, 2, 5, 6), np.float32)
    with lfrt.load(made.path, backend="torch", device="cpu") as engine:
        np.testing.assert_allclose(engine(white), made.source(white), 1e-3)


def test_an_overflow_that_was_not_mended_fails_the_gate(tmp_path, monkeypatch):
    monkeypatch.setattr("lfrt.export.precision.half.SAFE_MAGNITUDE", np.inf)
    with pytest.raises(Error, match=r"saturated.*layers\.1 \(Conv\) overflows.*--precision fp32"):
        built(overflowing(4200), tmp_path / "b", Options("fp16", max_loss=3), layout="stack")
    assert not list(tmp_path.iterdir())
    made = built(overflowing(4200), tmp_path / "b", layout="stack")
    assert "fp16" not in made.built.manifest.precisions


def test_an_overflow_at_run_time_is_never_hidden_in_pixels(tmp_path):
    made = built(overflowing(2000), tmp_path / "b", Options("fp16", max_loss=3), layout="stack")
    with lfrt.load(made.path, backend="torch", device="cpu") as engine:
        assert engine.precision == "fp16"
        with pytest.raises(Error, match="NaN or infinity from a finite frame in fp16"):
            engine(np.full((2, 2, 5, 6, 3), 4, np.float32))


def test_real_scenes_gate_fp16_by_the_decibels_lost(tmp_path):
    lfrt.write(tmp_path / "scene.npy", generate(0, 60, 60, max_disparity=0.1))
    layers = nn.Conv2d(4, 8, 1), nn.Conv2d(8, 49, 1)
    network = Lambda(lambda x, a, b: x[:, :1] + 0.01 * b(a(x).relu()), *layers)
    options = Options("fp16", [tmp_path / "scene.npy"])
    check = built(network, tmp_path / "a", options, layout="stack").built.checks["fp16"][-1]
    assert (check.case, check.gate) == ("scene.npy, 60x60", "loss ≤ 0.02 dB")
    assert 0 < abs(check.loss_db) < 0.01
    with pytest.raises(Error, match="most error comes from layers"):
        built(network, tmp_path / "b", Options("fp16", max_loss=1e-12), layout="stack")


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x, "Set --layout, --colour and --views"),
        (lambda x: x.view(5, 5), "fails on .* the layout 'stack' at test_build.py, line"),
        (lambda x: (x[:, :1].repeat(1, 49, 1, 1)).log(), "itself makes NaN"),
        (
            lambda x: x[:, :1].repeat(1, 49, 1, 1) * (2 if x.mean() > 0.5 else 1),
            "needs a tensor's values in Python at test_build.py",
        ),
        (lambda x: x[:, :1] + torch.rand(1, 49, 1, 1), "randomness"),
    ],
)
def test_a_network_that_cannot_be_built(tmp_path, forward, message):
    with pytest.raises(Error, match=message):
        built(Lambda(forward), tmp_path / "b", layout="stack")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Spec("vslfafe"), "--random-weights"),
        (Spec("nothing"), "is not a model"),
        (Spec("nothing.py:Net"), "No such file"),
        (Spec("tests.support.foreign_vslfafe:Other"), "no attribute 'Other'"),
        (Spec("tests.support.foreign_vslfafe:Net", hints=Hints(views=(2, 7), scale=3)), "returns"),
        (Spec("vslfafe-small", hints=Hints("macpi")), "states its own layout"),
    ],
)
def test_a_model_that_cannot_be_opened(spec, message):
    with pytest.raises(Error, match=message):
        open_source(spec)


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_bundle_is_what_a_build_makes_today(tmp_path, name):
    fresh = build_source(open_source(Spec(name)), tmp_path / "b").manifest
    shipped = open_bundle(name).manifest
    for fact in ("description", "stages", "tensors", "stride", "sizes", "tileable"):
        assert getattr(fresh, fact) == getattr(shipped, fact), fact
