"""Quilts and refocused pictures."""

import cv2
import numpy as np

import lfrt
from lfrt.core import depth_order
from lfrt.core.metrics import psnr
from tests.support.cameras import QUICK, inner_psnr


def test_a_quilt_is_the_same_with_both_axes_reversed_and_holds_its_focus_still(scene):
    assert depth_order.parallax(scene[3, 0, ..., 1] / 255, scene[3, 6, ..., 1] / 255).near == 1
    assert np.array_equal(lfrt.quilt(scene[::-1, ::-1], 1), lfrt.quilt(scene, -1))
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
