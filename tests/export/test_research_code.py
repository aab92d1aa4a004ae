"""Networks as researchers bring them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import lfrt
from lfrt import catalogue, testing
from lfrt.catalogue import Spec, open_source
from lfrt.export.build import Options, build_source
from lfrt.export.rewrite import fold
from lfrt.nets.distgasr.network import Config, DistgASR
from lfrt.runtime.bundle.folder import open_bundle, write_bundle
from tests.export.test_build import assert_runs_like_its_source
from tests.export.test_rewrites import kept, operators, reaches, rewritten, weights
from tests.support.commands import run_lfrt
from tests.support.networks import Lambda, built, error, lively, luma, tiny_vslfafe


def test_distgasr_has_the_published_keys(tmp_path):
    state = DistgASR().state_dict()
    assert (len(state), sum(w.numel() for w in state.values())) == (121, 2_675_840)
    assert state["DistgGroup.Group.3.Blocks.3.EPIConv.0.weight"].shape == (64, 64, 1, 4)
    assert state["UpSample.2.weight"].shape == (3136, 64, 1, 1)
    torch.save({"epoch": 70, "state_dict": state}, tmp_path / "DistgASR_HCI_2x2-7x7.pth.tar")
    assert catalogue.from_checkpoint(tmp_path / "DistgASR_HCI_2x2-7x7.pth.tar").config == Config()


def test_distgasr_loses_its_loops_shuffles_and_wide_head():
    converted = rewritten(lively(DistgASR(Config(4, 1, 1))))
    assert not kept(converted)
    assert not {"Slice", "Transpose", "DepthToSpace"} & set(operators(converted))
    assert (weights(converted)[-1], converted.rewrites[fold.RULE] > 0) == ((49, 4, 3, 3), True)
    assert reaches(converted) == [5]


def test_alternating_filters_and_3d_convolutions_through_einops():
    rearrange = pytest.importorskip("einops").rearrange

    def forward(x, spatial, angular, across):
        x = spatial(rearrange(x, "n c (u h) (v w) -> (n u v) c h w", u=3, v=3)).relu()
        h = x.shape[2]
        x = angular(rearrange(x, "(n u v) c h w -> (n h w) c u v", u=3, v=3)).relu()
        x = across(rearrange(x, "(n h w) c u v -> n c (u v) h w", n=1, h=h))
        return rearrange(x, "n u v h w -> n 1 (u h) (v w)")

    layers = (
        nn.Conv2d(1, 2, 3, 1, 2, 2),
        nn.Conv2d(2, 2, 3, 1, 1),
        nn.Conv3d(2, 3, (5, 3, 3), (2, 1, 1), (0, 1, 1)),
    )
    converted = rewritten(Lambda(forward, *layers), views_in=3, views_out=3)
    assert (kept(converted), reaches(converted)) == ([], [3])
    assert "Transpose" not in operators(converted)


def looped_to_macpi(x):
    h, w = x.shape[2] // 2, x.shape[3] // 2
    return torch.cat([torch.cat([x[..., i::h, j::w] for j in range(w)], 3) for i in range(h)], 2)


def view_by_view(function):
    def on_mosaic(x):
        h, w = x.shape[2] // 2, x.shape[3] // 2
        views = function(x.view(2, h, 2, w).transpose(1, 2).reshape(4, 1, h, w))
        return torch.cat([torch.cat(list(row), 2) for row in views.split(2)], 1)[None]

    return on_mosaic


SIZED = {
    "bicubic": view_by_view(lambda v: F.interpolate(v, scale_factor=2, mode="bicubic")),
    "a size in pixels": lambda x: F.interpolate(x, [2 * n for n in x.shape[2:]], mode="bilinear"),
    "softmax": view_by_view(
        lambda v: F.pixel_shuffle(v.flatten(1).softmax(1).view_as(v).expand(-1, 4, -1, -1), 2)
    ),
}


@pytest.mark.parametrize("skip", SIZED)
def test_per_pixel_loops_beside_a_kept_operator_that_names_the_size(skip):
    def forward(x, conv):
        macpi = conv(looped_to_macpi(x))
        rows = [torch.cat([macpi[..., i::2, j::2] for j in range(2)], 3) for i in range(2)]
        return F.pixel_shuffle(torch.cat(rows, 2), 2) + SIZED[skip](x)

    assert kept(rewritten(Lambda(forward, nn.Conv2d(1, 4, 3, 1, 2, 2)), views_out=2, scale=2))


def running_maximum(x):
    return torch.stack([x[:, :, : row + 1].amax(2) for row in range(x.shape[2])], 2)


def masked_by_a_loop(x):
    mask = torch.zeros(x.shape[3])
    for column in range(len(mask)):
        mask[column] = column % 3
    return x * mask


@pytest.mark.parametrize("forward", [running_maximum, masked_by_a_loop])
def test_a_loop_that_cannot_be_freed_of_its_size_is_named(forward):
    with pytest.raises(
        lfrt.Error, match=r"loops over pixels in Python at test_research_code.py, line.*--size"
    ):
        rewritten(Lambda(forward), views_out=2)


BASICLFSR_MODEL = """
import torch
from torch import nn
from option_file import args as parsed_on_import
from .blocks_file import to_views

class get_model(nn.Module):
    def __init__(self, args):
        super().__init__()
        args.scratch = self.scale = args.scale_factor
        self.conv = nn.Conv2d(1, self.scale**2, 3, padding=1).cuda()

    def forward(self, x, Lr_info):
        a = Lr_info[0]
        views = to_views(x, a).to("cuda:0") + torch.ones(1, device="cuda") - torch.ones(1).cuda()
        large = nn.functional.pixel_shuffle(self.conv(views), self.scale)
        large = large.view(a, a, *large.shape[2:])
        return large.transpose(1, 2).flatten(2).flatten(0, 1)[None, None]
"""


def test_basiclfsrs_convention_works_as_it_is(tmp_path, monkeypatch):
    models = tmp_path / "model/SR"
    models.mkdir(parents=True)
    (models / "Net.py").write_text(BASICLFSR_MODEL)
    (models / "blocks_file.py").write_text(
        "def to_views(x, a):\n"
        "    return x.view(a, -1, a, x.shape[3] // a).transpose(1, 2).flatten(0, 1)[:, None]"
    )
    (tmp_path / "option_file.py").write_text(
        "import argparse\nargs = argparse.ArgumentParser().parse_args()"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unused")  # so that sys.path is restored
    state = {f"conv.{k}": v for k, v in nn.Conv2d(1, 16, 3).state_dict().items()}
    checkpoint = tmp_path / "Net_5x5_4x_epoch_50_model.pth"
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save({"epoch": 50, "state_dict": state}, checkpoint)
    source = open_source(Spec("model/SR/Net.py:get_model", checkpoint))
    manifest = build_source(source, tmp_path / "b", Options("fp32")).manifest
    assert (manifest.description.views_in, manifest.description.scale, manifest.tileable) == (
        5,
        4,
        True,
    )
    assert_runs_like_its_source(tmp_path / "b", source)
    with pytest.raises(lfrt.Error, match="--scale"):
        open_source(Spec("model/SR/Net.py:get_model"))


def test_global_attention_runs_whole_or_with_the_users_consent(tmp_path):
    def forward(x):
        tokens = x.flatten(2).transpose(1, 2)
        attended = (tokens @ tokens.transpose(1, 2)).softmax(2) @ tokens
        return attended.transpose(1, 2).reshape(x.shape)

    made = built(Lambda(forward), tmp_path / "b", Options("fp32"), layout="stack", views_out=2)
    views = luma(70, 80)
    assert error(lfrt.load(made.path)(views), made.source(views)) < 1e-4
    with pytest.raises(lfrt.Error, match=r"needs [\d.]+MB.* [\d.]+ dB of the whole"):
        lfrt.load(made.path, memory_limit="100MB")(views)
    tiled = lfrt.load(made.path, memory_limit="100MB", accept_tiling_error=True)(views)
    assert 0 < np.abs(tiled - made.source(views)).max() < 0.5


def test_attention_across_one_pixels_views_tiles_exactly(tmp_path):
    def forward(x, conv):
        tokens = conv(x).permute(0, 2, 3, 1).reshape(-1, 4, 2)
        attended = (tokens @ tokens.transpose(1, 2)).softmax(2) @ tokens
        return attended.sum(2).view(1, *x.shape[2:], 4).permute(0, 3, 1, 2)

    network = Lambda(forward, nn.Conv2d(4, 8, 3, padding=1))
    made = built(network, tmp_path / "b", Options("fp32"), layout="stack", views_out=2)
    assert [stage.reach for stage in made.built.manifest.stages] == [1]
    with lfrt.load(made.path, tile=9) as engine:
        assert error(engine(luma(31, 38)), made.source(luma(31, 38))) < 1e-5


def test_positions_from_linspace_follow_the_frames_size():
    def forward(x):
        h, w = x.shape[2:]
        return x * torch.linspace(-1, 1, h)[:, None] + torch.linspace(0, w - 1, steps=w).sin()

    assert kept(rewritten(Lambda(forward), views_out=2))


@pytest.mark.parametrize("axes", [(2, 3), (3, 2)])
def test_attention_along_rows_or_columns_is_planned_for_what_it_holds(tmp_path, axes):
    def forward(x):
        tokens = x[0].permute(axes[0] - 1, axes[1] - 1, 0)
        attended = (tokens @ tokens.transpose(1, 2)).softmax(2) @ tokens
        return attended.permute(2, axes[0] - 2, axes[1] - 2)[None]

    made = built(Lambda(forward), tmp_path / "b", Options("fp32"), layout="stack", views_out=2)
    with lfrt.load(made.path) as engine:
        assert error(engine(luma(200, 200)), made.source(luma(200, 200))) < 1e-4
        assert engine.plan.memory > 2 * 4 * 200**3


@pytest.mark.parametrize("where", ["cpu", "simulated"])
def test_verify_names_the_first_layer_that_differs(capsys, tiny, tmp_path, request, where):
    if where == "simulated":
        request.getfixturevalue(where)
    state = tiny_vslfafe().state_dict()
    for key in (
        "body.layers.1.attention.layers.0.2.weight",
        "body.layers.1.attention.gate.3.weight",
    ):
        state[key] *= 1.5
    torch.save(state, tmp_path / "changed.pth")
    err = run_lfrt(
        capsys, "verify", tiny.path, "--source", tmp_path / "changed.pth", "--precision", "fp32"
    ).err
    assert "first leaves the source at body.layers.1.attention.layers.0.2," in err


def test_the_pytest_helpers(tiny, monkeypatch):
    assert testing.assert_parity(tiny.path, tiny_vslfafe(), precision="fp32")
    with pytest.raises(AssertionError, match="MISSED"):
        testing.assert_parity(tiny.path, tiny_vslfafe(seed=1))
    monkeypatch.setattr("lfrt.evaluation.timing.milliseconds", lambda call, *_, **__: [2.0])
    assert testing.assert_faster(tiny.path, tiny_vslfafe(), size=(8, 8)) == 1
    with pytest.raises(AssertionError, match="not 3"):
        testing.assert_faster(tiny.path, tiny_vslfafe(), times=3, size=(8, 8))


def test_inspect(capsys, tiny, tmp_path):
    def facts(thing):
        return json.loads(run_lfrt(capsys, "inspect", thing, "--json").out)

    torch.save(tiny_vslfafe().state_dict(), tmp_path / "ours.pth")
    torch.save({"conv.weight": torch.ones(8, 1, 3, 3)}, tmp_path / "theirs.pth")
    lfrt.write(tmp_path / "field.mat", luma(5, 6, side=7))
    ours, bundle = facts(tmp_path / "ours.pth"), facts(tiny.path)
    assert (ours["architecture"], ours["sizes"]["channels"]) == ("VSLFAFE", 4)
    assert ours["reach_of_each_stage"] == bundle["reach_of_each_stage"] == [7, 6, 0]
    assert (bundle["means_over_the_frame"], bundle["rewritten"]["flip removed"]) == (2, 24)
    assert facts(tmp_path / "theirs.pth")["weight_shapes"] == {"8x1x3x3": 1}
    assert facts(tmp_path / "field.mat")["pixels"] == "float32 luma"
    assert "kept as traced:" in run_lfrt(capsys, "inspect", "guided").out


def test_a_bundle_cannot_reach_outside_its_folder(tiny, tmp_path):
    linked = shutil.copytree(tiny.path, tmp_path / "linked")
    (linked / "parity.json").unlink()
    (linked / "parity.json").symlink_to(tiny.path / "parity.json")
    bundle = open_bundle(tiny.path)
    model = onnx.load_model_from_string(bundle.stages("fp32")[0])
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "secret")
    files = {"fp32_stage0.onnx": model.SerializeToString()}
    write_bundle(tmp_path / "external", replace(bundle.manifest), files)
    for name in ("linked", "external"):
        with pytest.raises(lfrt.Error, match="outside the bundle"):
            lfrt.load(tmp_path / name)


@pytest.mark.slow
def test_distgasr_at_the_papers_size(tmp_path):
    result = build_source(
        open_source(Spec("distgasr", random_weights=True)),
        tmp_path / "b",
        Options("fp16", targets=["sm89"]),
    )
    assert max(check.error for check in result.checks["fp32"]) < 1e-4
    assert list((tmp_path / "b/engines").glob("*.engine"))
