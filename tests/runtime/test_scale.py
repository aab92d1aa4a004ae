"""Where white lies: it is decided once, and a few pixels cannot move it."""

import json

import numpy as np
import pytest
from PIL import Image, ImageCms

import lfrt
from lfrt.core.io.images import read_image
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from tests.support.cameras import QUICK
from tests.support.commands import run_lfrt

CENTRE = [(3, 3)]
SMALL = ("--model", "vslfafe-small", "--backend", "onnxruntime")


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


def test_a_lamp_or_a_hot_pixel_harms_only_its_surroundings(scene):
    truth, far = scene[:, :, :96, :96] / np.float32(255), np.s_[..., 40:88, 40:88, :]
    scores = []
    with lfrt.load(**QUICK) as engine:
        for dtype, white, outlier in (
            ("f4", 1, 1),
            ("f4", 1, 60000),
            ("u2", 1023, 65535),
            ("f2", 60000, 65504),
        ):
            frame = (truth[::6, ::6] * white).astype(dtype)
            frame[:, :, 2:4, 2:4] = outlier
            made = engine(frame, select=CENTRE).astype(float)
            assert np.isfinite(made).all()
            scores.append(psnr(made[0][far] / white, truth[3, 3][far]))
    assert min(scores) > scores[0] - 0.3 > 36


def test_a_hot_pixel_does_not_hide_a_wrong_camera(capsys, scene, tmp_path):
    cameras = scene[::6, ::6, :96, :96].astype(np.uint16) * 4
    cameras[1, 1] = cameras[1, 1, ::-1, ::-1]
    cameras[0, 0, 5, 5] = 65535
    np.save(tmp_path / "in.npy", cameras)
    outcome = run_lfrt(capsys, "run", tmp_path / "in.npy", "-o", tmp_path / "out.npy", *SMALL[2:])
    assert (outcome.status, "match at no disparity" in outcome.err) == (1, True)


@pytest.mark.parametrize(("dtype", "white", "outlier"), [("u2", 1023, 60000), ("f4", 1, 17)])
def test_pictures_keep_the_inputs_brightness(capsys, scene, tmp_path, dtype, white, outlier):
    cameras = (scene[::6, ::6, :40, :48] * (white / 255)).astype(dtype)
    cameras[0, 0, 5, 5] = outlier
    np.save(source := tmp_path / "in.npy", cameras)
    run_lfrt(capsys, "run", source, "-o", tmp_path / "loop.gif", *SMALL)
    run_lfrt(capsys, "batch", source, "-o", tmp_path / "out", "--to", "quilt", *SMALL)
    [quilt] = map(read_image, tmp_path.glob("out/*.png"))
    with Image.open(tmp_path / "loop.gif") as loop:
        levels = np.mean(loop.convert("RGB")), quilt.mean() / np.iinfo(quilt.dtype).max * 255
    assert levels == pytest.approx([scene[:, :, :40, :48].mean()] * 2, abs=3)


def test_a_colour_profile_is_kept(capsys, scene, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    (tmp_path / "in").mkdir()
    for u, v in np.ndindex(2, 2):
        view = Image.fromarray(scene[6 * u, 6 * v, :24, :32])
        view.save(tmp_path / f"in/{u}_{v}.png", icc_profile=profile)
    for form in ("quilt", "views"):
        run_lfrt(capsys, "batch", tmp_path / "in", "-o", tmp_path / form, "--to", form, *SMALL)
        with Image.open(next((tmp_path / form).rglob("*.png"))) as picture:
            assert picture.info["icc_profile"] == profile
