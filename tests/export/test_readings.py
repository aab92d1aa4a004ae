"""A reading of a module is tested by its meaning, and what the field has can be described."""

import json
import shlex

import numpy as np
import pytest
import torch
from einops import rearrange
from torch import nn
from torch.nn import functional as F  # noqa: N812

import lfrt
from lfrt.core.scenes.generator import generate
from lfrt.export.frontend.discovery import source_for
from lfrt.export.frontend.hints import as_options
from tests.support.commands import run_lfrt
from tests.support.networks import Lambda, error, luma, pixels


def softened(x):
    """Any tensor whose last two axes are a view's."""
    planes = F.pad(x.reshape(-1, 1, *x.shape[-2:]), [1] * 4, "replicate")
    return (0.7 * x + 0.3 * F.avg_pool2d(planes, 3, 1).view(x.shape)).clone()


def blended(x, first=0, last=6, side=7):
    """(..., 2, 2, H, W) to (..., side, side, H, W)."""
    along = (torch.arange(side) - first) / (last - first)
    weights = torch.stack([1 - along, along], 1)
    return torch.einsum("ui,vj,...ijhw->...uvhw", weights, weights, x)


def in_layout(pattern, function, **lengths):
    def forward(x):
        axes = "b c u v h w"
        views = rearrange(x, f"{pattern} -> {axes}", u=2, v=2, **lengths)
        return rearrange(function(views), f"{axes} -> {pattern}")

    return forward


def in_levels(x):
    return blended((x.round() / 255).clamp(0, 1)) * 255


def new_views_alone(x):
    views = blended(x.view(1, 2, 2, *x.shape[2:])).flatten(1, 2)
    return views[:, [n for n in range(49) if n not in (0, 6, 42, 48)]]


MACPI, MOSAIC = "b c (h u) (w v)", "b c (u h) (v w)"
FOUND = {
    "--layout macpi": in_layout(MACPI, blended, c=1),
    "--layout mosaic": in_layout(MOSAIC, blended, c=1),
    "--layout 'b (c u v) h w' --colour rgb": in_layout("b (c u v) h w", blended, c=3),
    "--layout stack --colour rgb": in_layout("b (u v c) h w", blended, c=3),
    "--range 255": in_layout(MOSAIC, in_levels, c=1),
    "--cameras 1,5": in_layout(MOSAIC, lambda x: blended(x, 1, 5), c=1),
    "--views 2x2:8x8 --cameras 2,5": in_layout(MOSAIC, lambda x: blended(x, 2, 5, 8), c=1),
    "--key 1": lambda x: (
        0.6 * in_layout(MOSAIC, blended, c=1)(x),
        in_layout(MOSAIC, blended, c=1)(x),
    ),
    "--result-layout 'b (n c) h w'": new_views_alone,
    "--views each": lambda x: softened(F.conv2d(x, torch.eye(3)[..., None, None])),
}


@pytest.mark.parametrize("options", FOUND)
def test_the_reading_that_makes_the_scene_is_taken(options):
    assert options in as_options(source_for(Lambda(FOUND[options]), "net").description)


class Difference(nn.Module):
    def forward(self, x):
        views = rearrange(x, "1 1 (u h) (v w) -> 1 (u v) h w", u=3, v=3)
        return 8 * (views - views.mean(1, keepdim=True))


def test_where_the_test_cannot_tell_each_printed_command_builds(capsys, tmp_path):
    outcome = run_lfrt(capsys, "build", f"{__file__}:Difference", "-o", tmp_path / "b")
    commands = [
        shlex.split(line, True) for line in outcome.err.splitlines() if "lfrt build" in line
    ]
    assert (outcome.status, [c[c.index("--result") + 1] for c in commands]) == (
        1,
        ["map", "picture"],
    )
    assert (
        "like the true disparity" in run_lfrt(capsys, *commands[0][1:], "--precision", "fp32").out
    )
    assert lfrt.load(tmp_path / "b")(luma(9, 9, 3)).min() < -1


def test_a_network_for_one_picture_runs_on_each_view(rig, tmp_path):
    module = Lambda(softened)
    built = lfrt.build(module, tmp_path / "b", views="each", layout="b c h w", precision="fp32")
    assert "its noisy input" in built.notes[-1]
    assert (tmp_path / "b/preview.png").is_file()
    views = luma(12, 14, 4)[:3]
    expected = module(torch.tensor(views)).numpy()
    with rig.load(tmp_path / "b") as engine:
        assert error(engine(views), expected) < 1e-5
        assert error(engine(views, select=[(2, 1)])[0], expected[2, 1]) < 1e-5
    with lfrt.load(["vslfafe-small", tmp_path / "b"], device="cpu") as chain:
        assert chain(pixels(12, 14), select=[(3, 3)]).shape == (1, 12, 14, 3)


def test_a_row_builds_tiles_runs_and_is_scored(capsys, tmp_path):
    def forward(x):
        along = torch.linspace(0, 1, 5).view(5, 1, 1)
        return softened(x[:, :1] * (1 - along) + x[:, 1:] * along)

    lfrt.build(Lambda(forward), tmp_path / "b", views="1x2:1x5", precision="fp32")
    row = generate(0, 60, 70, (1, 5))
    with lfrt.load(tmp_path / "b") as whole, lfrt.load(tmp_path / "b", tile=16) as tiled:
        made = whole([row[0, 0], row[0, 4]])
        assert np.abs(made.astype(int) - tiled(row[:, ::4])).max() <= 1
    assert np.array_equal(made[:, ::4], row[:, ::4])
    lfrt.write(tmp_path / "row", row)
    scene, model = tmp_path / "row", ("--model", tmp_path / "b")
    run_lfrt(capsys, "run", scene, "-o", tmp_path / "out.npy", *model)
    assert np.array_equal(np.load(tmp_path / "out.npy"), made)
    mean = json.loads(run_lfrt(capsys, "eval", scene, "--json", *model).out)["mean"]
    assert mean["psnr"] == pytest.approx(mean["blend_psnr"], abs=2)

    # A stereo calibration, in which the right camera reads two rows lower, and its file.
    x, y = np.indices((60, 70), np.float32)[::-1]
    lfrt.Rig.from_maps([(x, y), (x, y + 2)], grid=(1, 2)).save(tmp_path / "rig.json")
    crooked = np.stack([row[0, 0], np.roll(row[0, 4], 2, 0)])[None]
    with lfrt.load(tmp_path / "b", rig=tmp_path / "rig.json") as engine:
        assert np.abs(engine(crooked).astype(int) - made)[:, :, 4:-8].max() <= 1
    with pytest.raises(lfrt.Error, match="rig is for 1x2 cameras, but live takes 2x2"):
        lfrt.load(rig=tmp_path / "rig.json")


class Guided(nn.Module):
    def forward(self, views, depth, guide, gains):
        return views * gains.view(4, 1, 1) + depth - guide


def test_further_arguments_are_maps_images_or_constants(rig, tmp_path):
    settings = {"layout": "stack", "views": (2, 2), "precision": "fp32", "result": "picture"}
    with pytest.raises(lfrt.Error, match=r"takes 4 arguments.*depth, guide, gains"):
        lfrt.build(Guided(), tmp_path / "b", **settings)
    inputs = {"depth": "map", "guide": "image", "gains": [1, 2, 3, 4]}
    lfrt.build(Guided(), tmp_path / "b", inputs=inputs, random_weights=True, **settings)
    views, depth, guide = luma(20, 30), 9 * luma(20, 30, seed=1)[0, 0], luma(20, 30, seed=2)[0, 0]
    expected = views * np.float32([[1, 2], [3, 4]])[..., None, None] + depth - guide
    with rig.load(tmp_path / "b", tile=8) as engine:
        assert error(engine(views, images={"depth": depth, "guide": guide}), expected) < 1e-6


class Hybrid(nn.Module):
    def forward(self, views, sharp):
        large = F.interpolate(views, scale_factor=2, mode="bicubic")
        return large + (sharp - large[:, 4:5]) * (torch.arange(9) == 4).view(9, 1, 1)


def test_eval_gives_a_hybrid_rig_its_sharp_view(capsys, tmp_path):
    lfrt.build(Hybrid(), tmp_path / "b", precision="fp32")
    lfrt.write(tmp_path / "scene.npy", generate(0, 40, 40, 3))
    scored = run_lfrt(capsys, "eval", tmp_path / "scene.npy", "--model", tmp_path / "b", "--json")
    first, centre, _ = json.loads(scored.out)["scenes"][0]["diagonal"]["lfrt"]
    assert first < 60 < centre


def test_patches_are_those_of_basiclfsrs_test(rig, tmp_path):
    """Its protocol, restated. The network's result depends on where each patch lies."""
    module = Lambda(lambda x: softened(x) - x.mean((2, 3), True))
    options = {"layout": "stack", "views": (2, 2), "precision": "fp32", "random_weights": True}
    lfrt.build(module, tmp_path / "b", patch=16, **options)
    views = luma(21, 35)
    padded = np.pad(views, [(0, 0), (0, 0), (4, 12), (4, 12)], "symmetric")
    patches = torch.tensor(padded).flatten(0, 1).unfold(1, 16, 8).unfold(2, 16, 8)
    made = module(rearrange(patches, "n y x h w -> (y x) n h w"))[..., 4:12, 4:12]
    expected = rearrange(made, "(y x) (u v) h w -> u v (y h) (x w)", y=patches.shape[1], u=2)
    with rig.load(tmp_path / "b") as engine:
        assert error(engine(views), expected[:, :, :21, :35].numpy()) < 1e-5
