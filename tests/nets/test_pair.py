"""`pair` through an engine, and any grid of cameras through either model."""

import numpy as np
import pytest

import lfrt
from lfrt.core import stereo
from lfrt.core.colour import luma
from lfrt.core.metrics import psnr
from tests.support.stereo import FAR, NEAR, grid_of_views, row_of_views


@pytest.fixture(scope="module")
def engine():
    with lfrt.load("pair", device="cpu", precision="fp32", compile=False) as loaded:
        yield loaded


def worst(made, truth):
    return min(
        psnr(luma(a[:, 12:-12]), luma(b[:, 12:-12])) for a, b in zip(made, truth, strict=True)
    )


@pytest.mark.parametrize("way", [1, -1])
def test_it_finds_the_range_and_which_camera_is_left(engine, way):
    row = row_of_views()[::way]
    [made], [maps] = engine([row[1], row[5]], views=(1, 7), span=1.5, disparity=True)
    assert np.array_equal(made[[1, 5]], row[[1, 5]])
    assert worst(made[2:5], row[2:5]) > 33
    assert worst(made[[0, 6]], row[[0, 6]]) > 28
    assert np.percentile(way * maps[3], (10, 90)) == pytest.approx((FAR, NEAR), abs=0.1)
    assert engine.stats.unmatched < 0.05


@pytest.mark.parametrize("way", [1, -1])
def test_occlusions_outvote_the_habits_of_photographs(way):
    """The scene is upside down, and its cameras agree at its nearest surface."""
    first, second = row_of_views()[[1, 5], ::-1]
    matches = stereo.match(*(first, np.roll(second, 4 * NEAR + 2, 1))[::way])
    assert (matches.near, matches.is_near_clear) == (-way, True)


def test_every_form_of_a_frame_gives_the_same_views(engine):
    cameras = row_of_views()[None, [1, 5]]
    expected = engine(cameras)
    assert np.array_equal(engine(cameras, select=[(0, 2)])[0], expected[0, 2])
    assert np.array_equal(next(engine.stream([cameras])), expected)
    assert psnr(engine(cameras / np.float32(255)), expected / 255) > 50
    assert psnr(engine(cameras.astype("u2") * 4) / 4, expected, 255) > 50
    with lfrt.load("pair", device="cpu", precision="fp32", tile=48, compile=False) as tiled:
        assert psnr(tiled(cameras), expected, 255) > 70


@pytest.mark.parametrize("size", [(1, 1), (2, 40), (33, 3), (24, 24)])
def test_no_finite_frame_is_refused(engine, size):
    noise = np.random.default_rng(0).random((1, 2, *size, 3), np.float32)
    for frame in (noise, 0 * noise, 1e4 * noise[..., 0]):
        assert np.isfinite(engine(frame)).all()


def test_unrelated_pictures_are_reported(engine):
    row = row_of_views()
    engine([row[1], row[5, ::-1]])
    assert engine.stats.unmatched > 0.4


def test_a_row_is_made_from_the_cameras_around_each_view(engine):
    row = row_of_views()
    engine.reset_stats()
    [made], [maps] = engine(list(row[::2]), disparity=True)
    assert np.array_equal(made[::2], row[::2])
    assert np.array_equal(made[3], engine([row[2], row[4]])[0, 3])
    assert np.percentile(maps[5], (10, 90)) == pytest.approx((FAR, NEAR), abs=0.1)
    assert engine.stats.frames == 2


def test_a_sparse_grid_is_too():
    scene = grid_of_views()
    with lfrt.load(device="cpu", precision="fp32", compile=False) as live:
        made = live(scene[::3, ::3])
        assert np.array_equal(made[::3, ::3], scene[::3, ::3])
        assert np.array_equal(made[3:, :3], live(scene[3::3, :4:3], views=(4, 4))[:, :3])
        assert live(scene[::6, ::6], views=(11, 6)).shape[:2] == (11, 6)
        with pytest.raises(lfrt.Error, match="at most 1"):
            live(scene[::6, ::6], span=1.2)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"span": 2.5}, "at most 2"), ({"span": 0}, "positive"), ({"views": (3, 3)}, "One row")],
)
def test_views_that_it_cannot_make_are_refused(engine, settings, words):
    with pytest.raises(lfrt.Error, match=words):
        engine(row_of_views()[None, :2], **settings)


@pytest.mark.parametrize("cameras", [[1, 5], [0, 2, 4, 6]])
def test_a_low_dark_camera_is_corrected(cameras):
    row = row_of_views(192, 288)[cameras]
    assert not lfrt.Rig.fit(list(row[:2])).offsets.any()
    crooked = row[:, 3:].copy()
    crooked[-1] = 0.9 * row[-1, :-3]
    rig = lfrt.Rig.fit(crooked[None])
    assert rig.grid == (1, len(cameras))
    drops = [rig.places(camera)[1].mean() for camera in range(len(rig.offsets))]
    assert drops[-1] - drops[0] == pytest.approx(3, abs=0.1)
    assert rig.gains[-1].mean() / rig.gains[0].mean() == pytest.approx(1 / 0.9, abs=0.015)


def test_on_a_gpu(engine, rig):
    cameras = row_of_views()[None, ::3, :40, :64]
    with rig.load("pair") as on_gpu:
        assert psnr(on_gpu(cameras), engine(cameras), 255) > 55


def test_real_rows_beat_the_classical_method(engine, shared):
    [row] = lfrt.read(shared / "data/rows/books")
    [made] = engine([row[1], row[5]], views=(1, 7), span=1.5)
    assert np.mean([psnr(luma(made[n]), luma(row[n])) for n in (2, 3, 4)]) > 35.8
