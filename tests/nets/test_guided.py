"""The shipped default model, through the runtime."""

from functools import partial

import cv2
import numpy as np
import pytest
from safetensors.torch import load_file

import lfrt
from lfrt.catalogue import shipped_weights
from lfrt.core.colour import RGB_TO_YCBCR, luma
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from lfrt.core.scenes.textures import noise
from lfrt.runtime.backends.onnxruntime import OnnxRuntime
from tests.support.commands import run_lfrt

SIZE = 64


def wall(disparity, u, v):
    """A colourful plane, seen from (u, v)."""
    rng = np.random.default_rng(0)
    texture = np.stack([noise(rng, 256, 0.8) for _ in range(3)], 2) * 0.12 + 0.5
    top, left = (round(96 + disparity * (place - 3)) for place in (u, v))
    return cv2.GaussianBlur(texture, (0, 0), 0.8)[top : top + SIZE, left : left + SIZE]


def corners(disparity):
    return np.array([[wall(disparity, u, v) for v in (0, 6)] for u in (0, 6)])


@pytest.fixture(scope="module")
def engine():
    with lfrt.load("guided", backend="onnxruntime", device="cpu") as engine:
        yield engine


def test_it_is_cheap(engine):
    assert engine.manifest.flops() <= 3e6


@pytest.mark.parametrize(("disparity", "position"), [(2, (2.5, 3)), (-3, (1, 5)), (0, (6, 0.5))])
def test_colour_and_disparity_anywhere_between_the_cameras(engine, disparity, position):
    [view], [found] = engine(corners(disparity), select=[position], disparity=True)
    inner = np.s_[18:-18, 18:-18]
    assert psnr(view[inner], wall(disparity, *position)[inner]) > 40
    assert found.dtype == np.float32
    assert np.abs(found[inner] - disparity).mean() < (0.2 if abs(disparity) == 3 else 0.05)


def test_chroma_follows_parallax(engine):
    scene = generate((1, 3), 96, 96).astype(np.float32) / 255
    chroma = partial(np.inner, RGB_TO_YCBCR[1:])
    [view], truth = engine(scene[::6, ::6], select=[(3, 3)]), chroma(scene[3, 3])
    assert psnr(chroma(view), truth) > psnr(chroma(scene[::6, ::6].mean((0, 1))), truth) + 3


def test_a_selection_is_the_same_picture_for_less_work(engine, monkeypatch):
    frame, made = corners(1), []
    every, maps = engine(frame, disparity=True)
    assert np.array_equal(every[::6, ::6], frame)
    run = OnnxRuntime._run
    monkeypatch.setattr(OnnxRuntime, "_run", lambda *arguments: made.append(run(*arguments)))
    with lfrt.load("guided", backend="onnxruntime", device="cpu") as selecting:
        made.clear()
        chosen = selecting(frame, select=[(3, 1), (6, 6), (3, 5), (3, 1)])
    np.testing.assert_allclose(chosen, every[[3, 6, 3, 3], [1, 6, 5, 1]], atol=1e-5)
    assert (len(made), selecting.plan.group, maps.shape) == (2, 2, (7, 7, SIZE, SIZE))


def test_tiles_and_groups_on_a_gpu(rig, engine):
    frame = generate((1, 3), 200, 200)[::6, ::6, :20]
    select = [(row, column) for row in (0, 2.5, 6) for column in range(7)]
    expected, maps = engine(frame, select=select, disparity=True)
    with rig.load("guided", tile=20) as on_gpu:
        from_host = on_gpu(frame, select=select, disparity=True)
        from_device = map(rig.download, on_gpu(rig.upload(frame), select=select, disparity=True))
        assert on_gpu.stats.unmatched == pytest.approx(engine.stats.unmatched, abs=1e-4)
    for views, found in (from_host, from_device):
        assert np.abs(views.astype(int) - expected).max() <= 1
        np.testing.assert_allclose(found, maps, atol=0.01)


def test_too_much_parallax_is_counted_and_never_refused(engine):
    engine.reset_stats()
    for frame in (corners(3), 0 * corners(0), luma(corners(-3))):
        engine(frame, select=[(3, 3)])
    assert engine.stats.out_of_range == 0
    engine(corners(6), select=[(3, 3)])
    assert engine.stats.out_of_range == 1


def test_the_command_does_not_write_ghosts_in_silence(capsys, tmp_path):
    np.save(tmp_path / "wide.npy", corners(8))
    arguments = ["run", tmp_path / "wide.npy", "-o", tmp_path / "out", "--select", "2.5,3"]
    arguments += ["--model", "guided", "--rig", "none"]
    status, _, err = run_lfrt(capsys, *arguments)
    assert (status, "makes ghosts" in err, (tmp_path / "out").exists()) == (1, True, False)
    assert "warning" in run_lfrt(capsys, *arguments, "--force").err
    assert (tmp_path / "out/view_2.5_03.png").is_file()


def test_fine_tuning_starts_from_the_shipped_weights(capsys, tmp_path):
    lfrt.write(tmp_path / "scene", generate(0, 32, 32))
    arguments = ["train", "--from", "guided", tmp_path / "scene", "--patch", 32, "--steps", 2]
    assert run_lfrt(capsys, *arguments, "-o", tmp_path / "run").status == 0
    before, after = map(
        load_file, (shipped_weights("guided"), tmp_path / "run/weights.safetensors")
    )
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 0.01
