"""The default model, and its views kernel against the module."""

import hashlib
import inspect
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.colour import luma, ycbcr
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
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
    monkeypatch.setattr("lfrt.runtime.starting.kernel_is_installed", lambda device: False)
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


def test_a_gpu_threads_plain_numbers_give_what_a_cpus_lanes_do():
    import numba

    from lfrt.kernels import views

    @numba.njit
    def one_by_one(scene, aims, mixing, constants, target, flag):
        for view, row, column in np.ndindex(target.shape[:3]):
            y, x, place = np.float32(row), np.float32(column), (view, row, column)
            views.draw_pixel(scene, aims, mixing, constants, y, x, target, place, flag)

    rng, one = np.random.default_rng(0), np.float32(1)
    scene = tuple(rng.uniform(-1, 1, (4, 8, 24, planes)).astype("f4") for planes in (6, 2, 4))
    scene[0][..., 0] *= 9  # disparities that leave the frame
    aims, mixing = views.aims_at(np.array(BETWEEN[1:])), np.eye(4, 5, dtype="f4")[:3]
    lanes, threads = np.zeros((2, 2, 8, 21, 3), "f4")
    unit, near, peak = np.float32([1 / 24, 1 / 8]), np.ones(1, "f4"), np.zeros(1, "f4")
    levels, flag = np.float32([1, 0, 1, 1, 0]), np.zeros(1, "i4")
    views.draw_rows(*scene, unit, near, peak, aims, mixing, levels, lanes, flag, 0, 0)
    one_by_one(scene, aims, mixing, (one, one, one, 0 * one), threads, flag)
    assert threads.std() > 0.1
    assert np.median(np.abs(lanes - threads)) < 1e-6
    assert np.mean(np.abs(lanes - threads) > 1e-3) < 0.01  # a nearest pixel may tip either way


def test_the_kernels_cache_is_renewed_with_what_it_inlines():
    from lfrt.core import view_weights
    from lfrt.kernels import lanes, pixels, views

    sources = "".join(map(inspect.getsource, (lanes, view_weights, pixels.gain_for)))
    assert hashlib.sha256(sources.encode()).hexdigest()[:8] == views.INLINED


def test_the_same_function_compiles_for_a_gpu(monkeypatch):
    from numba import cuda, float32, int32, int64, uint8

    from lfrt.kernels import views

    card = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: card)
    maps, line = float32[:, :, :, :], float32[::1]
    signature = (
        maps,
        maps,
        maps,
        line,
        line,
        line,
        float32[:, :, ::1],
        float32[:, ::1],
        line,
        uint8[:, :, :, :],
        int32[::1],
        int64,
        int64,
    )
    ptx = cuda.compile_ptx(views.gpu_function(), signature, fastmath=True, cc=(9, 0))[0]
    assert "ex2.approx" in ptx
    assert ".local" not in ptx


def test_a_1080p_frame_is_counted_within_its_budget(capsys):
    counts = json.loads(
        run_lfrt(capsys, "profile", "--size", "1920x1080", "--gpu", "h100", "--json").out
    )
    assert (counts["method"], counts["launches"] <= 300, counts["bytes"] <= 40e9) == (
        "counted",
        True,
        True,
    )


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
