"""Loops, quilts and refocused pictures, from views."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

import lfrt
from lfrt.core.display.parallax import parallax_of
from lfrt.core.metrics import psnr
from tests.support.cameras import QUICK, inner_psnr
from tests.support.stereo import FAR, NEAR, row_of_views


def plane_at(disparity, picture, rows=7, columns=7):
    """Its pixels wrap around, so that each view is exact."""
    moves = [-disparity * (np.arange(count) - count // 2) for count in (rows, columns)]
    return np.array([[np.roll(picture, (u, v), (0, 1)) for v in moves[1]] for u in moves[0]])


def frames_of(path):
    with Image.open(path) as loop:
        return np.array([frame.convert("RGB") for frame in ImageSequence.Iterator(loop)])


@pytest.mark.parametrize("way", [1, -1])
def test_the_range_and_the_near_end_are_measured(way):
    found = parallax_of(row_of_views()[None, ::way])
    assert sorted((way * found.low, way * found.high)) == pytest.approx((FAR, NEAR), abs=0.15)
    assert (found.near, found.is_guessed) == (way, False)


def test_a_quilt_is_the_same_with_both_axes_reversed_and_holds_its_focus_still(scene, caplog):
    assert np.array_equal(lfrt.quilt(scene[::-1, ::-1], 1), lfrt.quilt(scene, -1))
    assert not caplog.text
    tiles = np.split(lfrt.quilt(plane_at(-5, scene[3, 3], rows=1)), 7, 1)
    assert psnr(tiles[0], tiles[6], 255) > 40


def test_a_guess_about_near_is_said_and_can_be_overridden(scene, caplog):
    flat = plane_at(2, scene[3, 3], rows=1)
    guessed = lfrt.quilt(flat, 0)
    near = int(caplog.text.split("near=")[1].split(".")[0])
    caplog.clear()
    assert np.array_equal(np.split(lfrt.quilt(flat, 0, near), 7, 1), np.split(guessed, 7, 1)[::-1])
    assert not caplog.text


@pytest.mark.parametrize(("columns", "rows"), [(8, 6), (5, 9), (7, 7), (11, 6)])
def test_a_quilt_runs_from_the_bottom_left_to_the_top_right(columns, rows):
    row = np.arange(columns * rows, dtype="u1").reshape(-1, 1, 1, 1) * np.ones((32, 48, 3), "u1")
    numbers = np.arange(len(row)).reshape(rows, columns)
    assert np.array_equal(lfrt.quilt(row, 0, 1)[::32, ::48, 0], numbers[::-1])
    upright = lfrt.quilt(row, 0, 1, tiles=(rows, columns), aspect=0.5625)
    assert upright.shape == (32 * columns, 18 * rows, 3)
    with pytest.raises(lfrt.Error, match="takes 12 views"):
        lfrt.quilt(row, tiles=(4, 3))


def test_refocus_is_sharp_on_its_plane_only(scene):
    plane = plane_at(-2, scene[3, 3])
    assert inner_psnr(lfrt.refocus(plane), scene[3, 3]) > 45
    wide, narrow = (lfrt.refocus(plane, 0, aperture=share) for share in (1, 0.4))
    assert inner_psnr(wide, scene[3, 3]) < inner_psnr(narrow, scene[3, 3]) - 1 < 33


@pytest.mark.parametrize("rows", [7, 1])
def test_a_point_of_light_far_from_the_focus_is_one_smooth_spot(rows):
    light = np.zeros((128, 128, 3), np.float32)
    light[63:66, 63:66] = 1
    views = plane_at(8, light, rows)
    spot = lfrt.refocus(views, 0, maps=np.full(views.shape[:4], 8, np.float32))[..., 0]
    assert spot.sum() == pytest.approx(9, 0.02)
    assert spot[64, 52:77].min() > 0.8 * spot.max()
    assert spot[56, 64] > 0.3 * spot.max()


def test_the_map_the_focus_and_near_share_one_sign(scene):
    with lfrt.load(**QUICK) as engine:
        views, maps = engine(scene[::6, ::6], disparity=True)
    nearest = cv2.erode(np.uint8(np.abs(maps[3, 3] - 1) < 0.1), np.ones((13, 13))) > 0
    sharp, blurred = (
        lfrt.refocus(views, sign * np.median(maps[3, 3][nearest])) for sign in (1, -1)
    )
    truth = scene[3, 3][nearest]
    assert psnr(sharp[nearest], truth, 255) > 10 + psnr(blurred[nearest], truth, 255)
    assert np.array_equal(lfrt.quilt(views, 0, near=1), np.hstack(views[3]))


@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
def test_a_loop_shows_only_what_every_view_holds(scene, tmp_path, name):
    views = plane_at(5, scene[3, 3])
    views[:, ::2, 90:94, 120:124] = 0  # so that no two frames in a row are merged
    lfrt.write(tmp_path / name, views, focus=5)
    for frame in frames_of(tmp_path / name):
        assert psnr(frame[:, :60], scene[3, 3, 15:-15, 15:75], 255) > 32
        assert psnr(frame[:, -60:], scene[3, 3, 15:-15, -75:-15], 255) > 32


def test_a_gif_keeps_a_small_lamps_colour(tmp_path):
    rows, columns = np.indices((300, 400))
    room = np.uint8(np.dstack([90 + rows // 2, 60 + columns // 3, 40 + (rows + columns) // 6]))
    room[100:106, 200:206] = 20, 230, 60
    lfrt.write(tmp_path / "a.gif", plane_at(0, room, 1, 2), focus=0)
    frame = frames_of(tmp_path / "a.gif")[0]
    assert np.abs(frame[100:106, 200:206].mean((0, 1)) - (20, 230, 60)).max() < 8
    assert psnr(frame, room, 255) > 33


@pytest.mark.parametrize("name", ["maps", "maps.png", "maps.gif"])
def test_maps_are_not_clipped_into_pictures(tmp_path, name):
    maps = np.linspace(-3, 5, 4 * 8 * 8, dtype="f4").reshape(2, 2, 8, 8)
    layout = {"layout": "mosaic"} if name.endswith("png") else {}
    with pytest.raises(lfrt.Error, match="npy"):
        lfrt.write(tmp_path / name, maps, **layout)
    assert not list(tmp_path.iterdir())
