"""Frames whose geometry is found on shrunk copies. Here, small ones are made to count as large."""

import cv2
import numpy as np
import pytest

import lfrt
from lfrt.core.metrics import psnr
from lfrt.kernels import detail_cpu
from lfrt.runtime import zoom
from lfrt.runtime.output import magnifier
from tests.kernels import detail_cases
from tests.support.cameras import inner_psnr
from tests.support.stereo import FAR, NEAR, row_of_views

ON_CPU = {"device": "cpu", "precision": "fp32", "compile": False}
SOME = [(0, 0), (3, 3), (1, 5)]


@pytest.fixture
def halved(monkeypatch):
    monkeypatch.setattr("lfrt.runtime.executor.zoom_for", lambda height, width: 2)


@pytest.mark.parametrize(("dtype", "space", "tolerance"), detail_cases.KINDS)
def test_the_cpus_kernel_matches_its_source(dtype, space, tolerance):
    arrays = detail_cases.arrays_for(dtype, space)
    detail_cpu.add_detail(detail_cases.job_of(space, *arrays))
    detail_cases.assert_right(arrays, tolerance)


def test_any_frame_is_searched_at_a_bounded_size():
    assert [zoom.zoom_for(*size) for size in ((1440, 2560), (2160, 3840), (3024, 4032))] == [
        1,
        2,
        3,
    ]
    for size in np.random.default_rng(0).integers(1, 8193, (200, 2)).tolist():
        assert np.prod(zoom.shrunk_size(size, zoom.zoom_for(*size))) <= zoom.MOST_WHOLE_PIXELS


def test_views_get_the_cameras_detail_and_maps_count_full_pixels(halved, scene):
    odd = scene[:, :, :191, :253]
    with lfrt.load(**ON_CPU) as engine:
        views, maps = engine(odd[::6, ::6], select=SOME, disparity=True)
    assert np.array_equal(views[0], odd[0, 0])
    # The true view, without its detail, is more than any sketch could give.
    blurred = cv2.resize(cv2.resize(odd[3, 3], (127, 96), interpolation=cv2.INTER_AREA), (253, 191))
    assert inner_psnr(views[1], odd[3, 3]) > inner_psnr(blurred, odd[3, 3]) + 1
    assert np.percentile(maps[1], (10, 90)) == pytest.approx((-1, 1), abs=0.1)


def test_a_pair_too(halved):
    row = row_of_views(192, 288)
    with lfrt.load("pair", **ON_CPU) as engine:
        [views], [maps] = engine([row[1], row[5]], views=(1, 5), disparity=True)
    assert inner_psnr(views[2], row[3]) > 31
    assert np.percentile(maps[2], (10, 90)) == pytest.approx((FAR, NEAR), abs=0.15)


def test_pieces_and_groups_of_views_leave_no_seam(halved, scene, monkeypatch):
    cameras = scene[::6, ::6, :45, :71]
    with lfrt.load(**ON_CPU) as engine:
        whole = engine(cameras)
        assert psnr(engine(cameras / np.float32(255)), whole / 255) > 50
    monkeypatch.setattr(magnifier, "SKETCHED_VIEWS", 5)
    monkeypatch.setattr("lfrt.runtime.tiling.workspace.LARGEST_PIECE", (14, 26))
    with lfrt.load(tile=16, **ON_CPU) as engine:
        assert np.abs(engine(cameras).astype(int) - whole).max() <= 1


@pytest.mark.parametrize("model", ["live", "pair"])
def test_on_a_gpu(halved, rig, scene, model):
    cameras = (
        scene[::6, ::6, :49, :67] if model == "live" else row_of_views()[None, 1:6:4, :49, :67]
    )
    wanted = {"select": [(0, 0), (0, 2.5), (0, 4)], "disparity": True}
    with lfrt.load(model, **ON_CPU) as on_cpu, rig.load(model) as engine:
        expected, expected_maps = on_cpu(cameras, **wanted)
        from_device = map(rig.download, engine(rig.upload(cameras), **wanted))
        for views, maps in (engine(cameras, **wanted), from_device):
            assert psnr(views, expected, 255) > 50
            assert np.median(np.abs(maps - expected_maps)) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(("model", "rows"), [("live", 2), ("pair", 1)])
def test_twelve_megapixels_run_in_the_default_memory(scene, model, rows):
    large = [[cv2.resize(scene[u, v], (4032, 3024)) for v in (0, 3, 6)] for u in (0, 6)[:rows]]
    with lfrt.load(model, device="cpu") as engine:
        [view] = engine(np.array(large)[:, ::2], select=[(0, 3)])
    assert psnr(view[200:-200, 200:-200], large[0][1][200:-200, 200:-200], 255) > 33
