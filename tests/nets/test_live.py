"""The default model, and its views kernel against the module."""

import json
import re

import cv2
import numpy as np
import pytest

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.colour import luma, ycbcr
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.runtime.backends.pytorch import counting
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.output import KERNELS
from tests.runtime.fused_cases import stage_tensors
from tests.support.commands import run_lfrt
from tests.support.networks import pixels

SCENE = generate((1, 9), 120, 152)
BETWEEN = [(0, 0), (2.5, 3), (6, 1.25)]


@pytest.fixture(scope="module")
def engine():
    with lfrt.load(backend="onnxruntime", device="cpu") as engine:
        yield engine


def test_the_kernel_and_the_plain_graph_both_match_the_module(engine, monkeypatch):
    views = ycbcr(SCENE[::6, ::6, :45, :61])
    expected = open_source(Spec("live")).outputs({"views": views})
    monkeypatch.delitem(KERNELS, "views")
    with lfrt.load(backend="onnxruntime", device="cpu") as graph:
        for each in (engine, graph):
            made = each.raw({"views": views})
            assert psnr(made["dense"], expected["dense"]) > 80
            assert psnr(made["disparity"], expected["disparity"]) > 55


@pytest.mark.parametrize("tile", [None, 32])
def test_on_a_gpu_whole_and_in_tiles(rig, engine, tile):
    cameras = np.tile(SCENE[::6, ::6, :24], (1, 1, 1, 2, 1))
    views, disparity = engine(cameras, select=BETWEEN, disparity=True)
    with rig.load("live", tile=tile) as on_gpu:
        made = on_gpu(cameras, select=BETWEEN, disparity=True)
        assert psnr(rig.download(on_gpu(rig.upload(cameras), select=BETWEEN)), views, 255) > 60
    assert psnr(made[0], views, 255) > 60
    assert psnr(made[1], disparity) > 50
    assert np.array_equal(made[0][0], cameras[0, 0])


@pytest.mark.parametrize("dtype", ["uint16", "float16", "float32"])
def test_every_type_gives_the_same_picture(engine, dtype):
    cameras, white = SCENE[::6, ::6, :40, :48], 65535 if dtype == "uint16" else 1
    made = engine((cameras * (white / 255)).astype(dtype), select=BETWEEN)
    assert psnr((made / np.float32(white)).clip(0, 1), engine(cameras, select=BETWEEN) / 255) > 50


@pytest.mark.parametrize("rows", [(0, 6), (1, 5)], ids=["square", "narrower in height"])
def test_a_parallel_rig_is_as_good_as_a_converged_one(engine, rows):
    scene = generate((1, 9), 250, 330, max_disparity=1)
    parallel = np.array(
        [[np.roll(scene[u, v], (15 - 5 * u, 15 - 5 * v), (0, 1)) for v in (0, 6)] for u in rows]
    )
    wide, converged = (
        psnr(luma(engine(c, select=[(3, 3)]))[0, 40:-40, 40:-40], luma(scene[3, 3])[40:-40, 40:-40])
        for c in (parallel, scene[::6, ::6])
    )
    assert wide > converged - 1 > 30


def test_it_is_the_default(engine):
    assert engine.manifest.name == "live"


def test_a_lost_object_is_reported(engine):
    cameras = SCENE[::6, ::6].copy()
    engine(cameras, select=[(3, 3)])
    assert engine.stats.unmatched < 0.01
    face = cv2.resize(pixels(6, 6)[0, 0], (40, 44), interpolation=cv2.INTER_CUBIC)
    for u, v in np.ndindex(2, 2):  # far nearer than any disparity that it looks for
        cameras[u, v, 8 + 55 * u :, 20 + 55 * v :][:44, :40] = face
    engine(cameras, select=[(3, 3)])
    assert engine.stats.unmatched > 0.03


@pytest.mark.slow
def test_a_1080p_frame_is_estimated_within_its_budget(capsys):
    counts = json.loads(
        run_lfrt(capsys, "profile", "--size", "1920x1080", "--gpu", "h100", "--json").out
    )
    assert counts["method"] == "counted"
    assert counts["floor_ms"] < counts["estimate_ms"] <= 25
    assert counts["launches"] <= 250
    assert counts["bytes"] <= 30e9
    for layer in counts["layers"]:  # cuDNN would copy, to pad channels or to filter single planes
        if channels := re.match(r"convolution (\d+) to (\d+)", layer["name"]):
            assert int(channels[1]) % 8 == int(channels[2]) % 8 == 0


def test_scheduling_expands_no_kernel_without_bound():
    """Inductor repeats an unstored value at each use, and its time follows the count."""
    bundle, operations = open_bundle("live"), []

    def visit(node):
        bodies = [part._body for part in node.get_nodes() if hasattr(part, "_body")]
        operations.append(sum(len(body.root_block.graph.nodes) for body in bodies))

    tensors = stage_tensors(bundle.manifest, 4, (1080, 1920), fill=False)
    counting.schedule(bundle.stages("fp16")[4], tensors, visit)
    assert 100 < max(operations) < 2500


def test_it_trains_from_nothing_and_fine_tunes(capsys, tmp_path):
    lfrt.write(tmp_path / "scene.npy", SCENE[:, :, :40, :40])
    quick = ("--steps", 2, "--batch", 1, "--patch", 32, "--device", "cpu")
    for name, more in (
        ("new", ["--network", "live"]),
        ("tuned", ["--from", "live", tmp_path / "scene.npy"]),
    ):
        assert not run_lfrt(capsys, "train", "-o", tmp_path / name, *quick, *more).status
        assert open_source(
            Spec(str(tmp_path / name / "weights.safetensors"))
        ).description.takes_positions
