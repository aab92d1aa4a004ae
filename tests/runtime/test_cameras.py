"""Cameras that are misaligned or differ in tone, and cameras that do neither."""

import json
from functools import cache

import cv2
import numpy as np
import pytest

import lfrt
from lfrt.capture import examined
from lfrt.core.encoding import Encoding
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from tests.support.cameras import QUICK, as_buffer, inner_psnr, misaligned, noise, three_planes
from tests.support.commands import run_lfrt


@pytest.mark.parametrize("barrel", [0, 0.03])
def test_a_fitted_rig_restores_the_cameras(scene, barrel, tmp_path):
    cameras = misaligned(scene[::6, ::6], barrel)
    lfrt.Rig.fit(cameras).save(tmp_path / "rig.json")
    assert (
        inner_psnr(lfrt.Rig.load(tmp_path / "rig.json").apply(cameras), scene[::6, ::6])
        > 30
        > inner_psnr(cameras, scene[::6, ::6]) + 8
    )


def test_an_engine_applies_its_rig_in_any_order_and_sees_it_drift(rig, scene):
    cameras = np.ascontiguousarray(misaligned(scene[::6, ::6]).swapaxes(0, 1)[:, :, :128, :160])
    fitted, wanted = lfrt.Rig.fit(cameras), [(0, 6), (2, 5)]
    assert fitted.orientation == "swap"
    with (
        lfrt.load("vslfafe-small", **QUICK) as plain,
        rig.load("vslfafe-small", rig=fitted) as engine,
    ):
        expected = plain(fitted.apply(cameras).swapaxes(0, 1), select=[(6, 0), (5, 2)])
        assert psnr(engine(cameras, select=wanted), expected, 255) > 48
        assert psnr(rig.download(engine(rig.upload(cameras), select=wanted)), expected, 255) > 48
        assert engine.stats.drift < 0.3
        cameras[1, 1] = np.roll(cameras[1, 1], 2, 0)
        engine(cameras, select=wanted)
        assert engine.stats.drift > 0.8


def test_run_aligns_only_cameras_that_disagree(capsys, scene, tmp_path):
    for name, cameras in (("true", scene[::6, ::6]), ("off", misaligned(scene[::6, ::6]))):
        lfrt.write(tmp_path / f"{name}.npy", cameras)
        outcome = run_lfrt(
            capsys,
            "run",
            tmp_path / f"{name}.npy",
            "-o",
            tmp_path / f"{name}-out.npy",
            "--select",
            "0,0",
            "--model",
            "vslfafe-small",
        )
        made = np.load(tmp_path / f"{name}-out.npy")[0, 0]
        assert ("Aligning" in outcome.err, np.array_equal(made, cameras[0, 0])) == (
            name == "off",
            name == "true",
        )
    report = json.loads(
        run_lfrt(capsys, "align", tmp_path / "off.npy", "-o", tmp_path / "rig.json", "--json").out
    )
    assert report["error"] < 0.15 < 2 < report["misalignment"]


def test_what_is_no_grid_of_four_is_named(scene):
    for cameras, message in (
        (scene[[0, 0]][:, ::6], "given twice"),
        (scene[3, ::2].reshape(2, 2, *scene.shape[2:]), "one row"),
        (np.full((2, 2, 99, 99, 3), 128, np.uint8), "too little texture"),
    ):
        with pytest.raises(lfrt.Error, match=message):
            lfrt.Rig.fit(cameras)


def test_opencvs_calibration(scene):
    matrix, distortion = (
        np.array([[200, 0, 128], [0, 200, 96], [0, 0, 1.0]]),
        np.array([-0.2, 0.05, 0.001, 0, 0]),
    )
    turn = cv2.Rodrigues(np.array([0.01, -0.02, 0.01]))[0]
    rig = lfrt.Rig.from_opencv(
        (192, 256), *([each] * 4 for each in (matrix, distortion, turn, matrix))
    )
    tables = cv2.initUndistortRectifyMap(matrix, distortion, turn, matrix, (256, 192), cv2.CV_32FC1)
    assert np.abs(rig.places(3) - tables).max() < 0.01


def aligned_case(seed):
    """A crop of a scene, or one plane that may repeat. Half of them have noise."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(64, 150, 2)
    if seed % 4 < 2:
        top, left = rng.integers(0, 42, 2)
        scene = three_planes() if seed % 8 < 2 else wide_scene(seed % 5)
        cameras = scene[::6, ::6, top : top + height, left : left + width]
    else:
        texture = np.dstack([128 + 30 * noise(rng, 200, rng.uniform(0.8, 4))] * 3)
        if seed % 8 < 4:
            period = rng.integers(6, 30)
            texture = np.tile(texture[:period, :period], (34, 34, 1))
        step = rng.integers(-12, 13)
        rows = [[np.roll(texture, (step * u, step * v), (0, 1)) for v in (0, 1)] for u in (0, 1)]
        cameras = np.array(rows)[:, :, 16 : 16 + height, 16 : 16 + width]
    return np.uint8((cameras + rng.normal(0, 4 * (seed % 2), cameras.shape)).clip(0, 255))


@cache
def wide_scene(seed):
    return generate(seed, 192, 192)


@pytest.mark.parametrize(
    "seeds", [range(48), pytest.param(range(48, 200), marks=pytest.mark.slow)], ids=str
)
def test_aligned_cameras_are_neither_changed_nor_refused(seeds):
    for seed in seeds:
        capture = examined([aligned_case(seed)], Encoding(), seed, "auto", "auto", is_rig=True)
        assert (capture.rig, capture.orientation) == (None, "as-stored"), seed


def with_tone(cameras, fault):
    levels = cameras.reshape(4, *cameras.shape[2:]) / 255
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in levels.shape[1:3]), indexing="ij")
    each = np.array([1, -1, 0.5, -0.5])[:, None, None, None]
    changed = {
        "gain": levels * (1 + 0.08 * each),
        "gamma": levels ** (1.2**each),
        "shading": levels * np.exp(0.12 * each * (x * x + y * y)[..., None]),
    }[fault]
    return np.uint8(np.rint(255 * changed).clip(0, 255)).reshape(cameras.shape)


@pytest.mark.parametrize("fault", ["gain", "gamma", "shading"])
def test_tone_is_matched_and_never_taken_for_parallax(capsys, scene, tmp_path, fault):
    cameras = with_tone(scene[::6, ::6], fault)
    assert inner_psnr(lfrt.Rig.fit(cameras).apply(cameras), scene[::6, ::6]) > 42
    np.save(tmp_path / "in.npy", cameras)
    for rig in ("auto", "none"):
        run = "run", tmp_path / "in.npy", "-o", tmp_path / f"{rig}.npy", "--select", "1,1"
        outcome = run_lfrt(capsys, *run, "--rig", rig, "--backend", "onnxruntime")
        assert (outcome.status, "ghosts" in outcome.err) == (0, False)
        assert ("Matching the tone" in outcome.err) == (rig == "auto")


def test_a_running_engine_takes_a_new_rig_and_refuses_other_settings(scene, tiny):
    cameras = misaligned(scene[::6, ::6])
    fitted = lfrt.Rig.fit(cameras)
    with lfrt.load(tiny.path, **QUICK) as engine:
        for engine.rig, expected in ((fitted, fitted.apply(cameras)), (None, cameras)):
            assert np.array_equal(engine(cameras, select=[(6, 0)])[0], expected[1, 0])
        with pytest.raises(lfrt.Error, match="no effect"):
            engine.precision = "fp16"


def test_a_rig_is_fitted_from_the_buffers_that_an_engine_takes(scene):
    cameras = misaligned(scene[::6, ::6])
    expected = lfrt.Rig.fit(cameras)
    buffers = [as_buffer(view, "nv12") for row in cameras for view in row]
    for fitted in (
        lfrt.Rig.fit(buffers, pixel_format="nv12"),
        lfrt.Rig.fit(cameras[..., ::-1], channel_order="bgr"),
    ):
        assert max(np.abs(fitted.places(n) - expected.places(n)).max() for n in range(4)) < 0.2
        assert np.abs(fitted.gains - expected.gains).max() < 0.02


def test_a_rig_file_of_version_1_opens_whole(tmp_path):
    offsets = np.zeros((4, 2, 12, 12))
    offsets[1, 0, 0, 0] = 2  # the second camera is read two pixels to the right
    gains = [[1, 1, 1], [1, 1, 1], [0.5, 1, 1], [1, 1, 1]]
    content = {"version": 1, "height": 8.0, "width": 12, "orientation": "swap", "report": {}}
    content |= {"gains": gains, "offsets": offsets.tolist()}
    (tmp_path / "rig.json").write_text(json.dumps(content))
    rig = lfrt.Rig.load(tmp_path / "rig.json")
    cameras = np.random.default_rng(0).integers(0, 127, (2, 2, 8, 12, 3), np.uint8) * 2
    made = rig.apply(cameras)
    assert rig.orientation == "swap"
    assert np.array_equal(made[0, 1, :, :-2], cameras[0, 1, :, 2:])
    assert np.array_equal(made[1, 0], cameras[1, 0] * gains[2])
