"""Cameras' own buffers: YUV, separate planes and Bayer mosaics."""

import numpy as np
import pytest

import lfrt
from lfrt.core.metrics import psnr
from tests.support.cameras import QUICK, as_buffer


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


def test_a_bayer_sensors_black_level_white_balance_and_gamma(rig, tiny):
    colour, balance = np.array([200, 120, 40]), np.array([2, 1, 1.5])
    linear = 64 + (colour / 255) ** 2.2 * (1023 - 64) / balance
    mosaic = np.tile(np.uint16(np.rint(linear[[[0, 1], [1, 2]]])), (6, 8))
    sensor = {"bits": 10, "black_level": 64, "white_balance": tuple(balance), "gamma": 2.2}
    with rig.load(tiny.path, pixel_format="rggb", **sensor) as engine:
        assert np.abs(engine([mosaic] * 4)[0, 0] / 1023 * 255 - colour).max() < 1.5


@pytest.mark.parametrize(
    "settings",
    [
        {"matrix": "bt709"},
        {"pixel_format": "rggb", "full_range": True},
        {"pixel_format": "nv12", "gamma": 2.2},
        {"black_level": 16},
    ],
    ids=str,
)
def test_a_setting_with_no_effect_is_an_error(tiny, settings):
    with pytest.raises(lfrt.Error, match="no effect"):
        lfrt.load(tiny.path, **settings)
