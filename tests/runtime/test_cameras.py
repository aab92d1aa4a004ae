"""Real cameras: their depth, their buffers and their misalignment."""

import json

import cv2
import numpy as np
import pytest

import lfrt
from lfrt.core import depth_order
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from tests.support.commands import run_lfrt

QUICK = {"backend": "onnxruntime", "device": "cpu"}
CENTRE = [(3, 3)]


def noise(rng, side, sigma):
    blurred = cv2.GaussianBlur(rng.normal(size=(side, side)), (0, 0), sigma)
    return blurred / blurred.std()


@pytest.fixture(scope="module")
def scene():
    """Three textured planes, of which the nearest moves left."""
    rng = np.random.default_rng(0)
    textures = [
        np.dstack([0.5 + noise(rng, 256, 1.5) / 12 + noise(rng, 256, 6) / 12] * 3)
        * rng.uniform(0.6, 1, 3)
        for _ in range(3)
    ]
    masks = [np.ones((256, 256), bool), noise(rng, 256, 24) > 0.3, noise(rng, 256, 20) > 0.8]
    views = np.zeros((7, 7, 256, 256, 3))
    for u, v in np.ndindex(7, 7):
        for texture, mask, step in zip(textures, masks, (1, 0, -1), strict=True):
            moved, covered = (
                np.roll(each, (step * (u - 3), step * (v - 3)), (0, 1)) for each in (texture, mask)
            )
            views[u, v][covered] = moved[covered]
    return np.uint8(255 * views[:, :, 32:-32].clip(0, 1))


def misaligned(cameras, barrel=0.0):
    """Shift, roll, gain and distortion that are zero on average, so that the truth stays the
    truth."""
    (height, width), result = cameras.shape[2:4], []
    y, x = (
        np.indices((height, width), np.float32)
        - np.float32([height - 1, width - 1])[:, None, None] / 2
    )
    faults = zip(
        (3, -1, -4, 2),
        (-2, 4, 1, -3),
        (0.01, -0.008, 0.004, -0.006),
        (1, -1, -0.5, 0.5),
        (1.07, 0.95, 1.02, 0.965),
        strict=True,
    )
    for view, (right, down, roll, bend, gain) in zip(
        cameras.reshape(4, height, width, 3), faults, strict=True
    ):
        zoom = 1 + barrel * bend * (x * x + y * y) / (x * x + y * y).max()
        tables = (
            zoom * x - roll * y + right + (width - 1) / 2,
            zoom * y + roll * x + down + (height - 1) / 2,
        )
        result.append(
            cv2.remap(np.float32(view), *tables, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
            * gain
        )
    return np.uint8(np.rint(result).clip(0, 255)).reshape(cameras.shape)


def inner_psnr(result, truth):
    return psnr(result[..., 16:-16, 16:-16, :], truth[..., 16:-16, 16:-16, :], 255)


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
    assert np.abs(rig.tables[3] - tables).max() < 0.01


def as_buffer(rgb, name):
    if name in ("nv12", "nv21", "i420"):
        i420 = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
        woven = (
            i420[len(rgb) :]
            .reshape(2, -1)[:: -1 if name == "nv21" else 1]
            .T.reshape(-1, rgb.shape[1])
        )
        return i420 if name == "i420" else np.vstack([i420[: len(rgb)], woven])
    if name in ("yuyv", "uyvy", "bgra", "rgba"):
        return cv2.cvtColor(rgb, getattr(cv2, f"COLOR_RGB2{'YUV_' * ('y' in name)}{name.upper()}"))
    mosaic = np.empty(rgb.shape[:2], np.uint8)
    for site, colour in enumerate(name):
        mosaic[site // 2 :: 2, site % 2 :: 2] = rgb[
            site // 2 :: 2, site % 2 :: 2, "rgb".index(colour)
        ]
    return mosaic


@pytest.mark.parametrize("name", "nv12 nv21 i420 yuyv uyvy bgra rgba rggb grbg gbrg bggr".split())
def test_a_cameras_own_buffers_alone_or_combined(scene, tiny, name):
    cameras = np.ascontiguousarray(scene[::6, ::6, :24, :32])
    combined = np.vstack([np.hstack(row) for row in cameras])
    with (
        lfrt.load(tiny.path, pixel_format=name, channel_order="bgr", **QUICK) as apart,
        lfrt.load(tiny.path, pixel_format=name, layout="mosaic", **QUICK) as together,
    ):
        apart.warm_up((24, 32))
        [made] = apart.stream([[as_buffer(view, name) for row in cameras for view in row]])
        assert psnr(made[::6, ::6, ..., ::-1], cameras, 255) > 30
        assert (
            np.abs(
                together(as_buffer(combined, name))[::6, ::6].astype(int)
                - made[::6, ::6, ..., ::-1]
            ).max()
            <= 1
        )
        with pytest.raises(lfrt.Error, match=f"A {name} frame is"):
            apart(cameras)


def test_ten_bit_yuv_needs_its_depth_and_then_keeps_its_colour(rig, tiny):
    red = np.full((12, 16, 3), (200, 30, 30), np.uint8)
    low_bits = [as_buffer(red, "i420").astype(np.uint16) << 2] * 4
    with (
        rig.load(tiny.path, pixel_format="i420") as engine,
        pytest.raises(lfrt.Error, match="bits"),
    ):
        engine(low_bits)
    with rig.load(tiny.path, pixel_format="i420", bits=10) as engine:
        assert np.abs(engine(low_bits)[0, 0] / 1023 * 255 - red).max() < 2
    with rig.load(tiny.path, pixel_format="p010") as engine:
        high_bits = [as_buffer(red, "nv12").astype(np.uint16) << 8] * 4
        assert np.abs(engine(high_bits)[0, 0] / 257 - red).max() < 2


def test_a_decoders_padded_surface_is_read_in_place_as_two_planes(rig, scene, tiny):
    buffers = [as_buffer(view, "nv12") for row in scene[::6, ::6, :20, :24] for view in row]
    surfaces = np.full((4, 48, 32), 77, np.uint8)  # 32 rows are kept for luma, and 16 for chroma
    for surface, buffer in zip(surfaces, buffers, strict=True):
        surface[:20, :24], surface[32:42, :24] = buffer[:20], buffer[20:]
    with rig.load(tiny.path, pixel_format="nv12") as engine:
        expected = engine(buffers)
        for given, fetch in ((surfaces, np.asarray), (rig.upload(surfaces), rig.download)):
            planes = [(given[n, :20, :24], given[n, 32:42, :24]) for n in range(4)]
            assert np.array_equal(fetch(engine(planes)), expected)
        with pytest.raises(lfrt.Error, match="pair of luma"):
            engine([(surface[:20], surface[32:]) for surface in surfaces])


def test_every_depth_and_exposure_gives_the_same_quality():
    truth = generate((1, 5), 64, 64)
    forms = [
        (np.uint8, 255),
        (np.uint16, 1023),
        (np.uint16, 16383),
        (np.float32, 255),
        (np.float32, 0.25),
    ]
    with lfrt.load("vslfafe-small", **QUICK) as engine:
        scores = [
            psnr(
                engine((truth[::6, ::6] * (white / 255)).astype(dtype), select=CENTRE)[0] / white,
                truth[3, 3] / 255,
            )
            for dtype, white in forms
        ]
    assert np.ptp(scores) < 0.3


def test_eval_scores_ten_bits_as_it_does_eight(capsys, tmp_path):
    truth = generate((1, 5), 64, 64)
    lfrt.write(tmp_path / "8.npy", truth)
    lfrt.write(tmp_path / "10.npy", np.uint16(np.rint(truth * (1023 / 255))))
    rows = json.loads(
        run_lfrt(
            capsys,
            "eval",
            tmp_path / "8.npy",
            tmp_path / "10.npy",
            "--model",
            "vslfafe-small",
            "--json",
        ).out
    )["scenes"]
    assert rows[0]["psnr"] == pytest.approx(rows[1]["psnr"], abs=0.1)


def test_a_quilt_is_the_same_with_both_axes_reversed_and_holds_its_focus_still(scene):
    assert depth_order.parallax(scene[3, 0, ..., 1] / 255, scene[3, 6, ..., 1] / 255).near == -1
    assert np.array_equal(lfrt.quilt(scene[::-1, ::-1], -1), lfrt.quilt(scene, 1))
    sliding = np.stack([np.roll(scene[3, 3], 5 * column, 1) for column in range(7)])
    tiles = np.split(lfrt.quilt(sliding), 7, 1)
    assert inner_psnr(tiles[0], tiles[6]) > 40


def test_refocus_is_sharp_on_its_plane_only(scene):
    plane = np.array(
        [[np.roll(scene[3, 3], (2 * u, 2 * v), (0, 1)) for v in range(-3, 4)] for u in range(-3, 4)]
    )
    assert (
        inner_psnr(lfrt.refocus(plane), scene[3, 3])
        > 45
        > 30
        > inner_psnr(lfrt.refocus(plane, 0), scene[3, 3])
    )
