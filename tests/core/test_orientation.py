import numpy as np
import pytest

import lfrt
from lfrt.core.crops import cameras_of
from lfrt.core.encoding import Encoding
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.io.files import open_views
from lfrt.core.ordering import measured_order
from lfrt.core.orientation import OF_A_GRID, OF_FOUR_CAMERAS, ORIENTATIONS
from lfrt.core.scenes.generator import generate
from tests.support.commands import run_lfrt

SCENE = generate((1, 3), 96, 96)


def measure(views):
    return measured_order([views], Encoding.of(views))


@pytest.mark.parametrize("name", OF_FOUR_CAMERAS)
def test_each_fault_is_found(name):
    cameras = SCENE[::6, ::6]
    stored = cameras.reshape(4, 96, 96, 3)[np.argsort(ORIENTATIONS[name].cameras((2, 2)))]
    assert measure(stored.reshape(cameras.shape)) == name


def test_no_evidence_changes_nothing():
    noise = np.random.default_rng(0).random((2, 2, 60, 70), np.float32)
    still = noise[:1, :1] + 0.02 * noise
    for corners in (noise, still, 0 * noise, noise[:, :, :1, :1], SCENE[::-6, ::-6]):
        assert measure(corners) == "as-stored"


def test_real_scenes_in_every_order(shared):
    for path in [*(shared / "data/tune").iterdir(), *(shared / "data/corners").iterdir()]:
        corners = cameras_of(open_views(path), CORNERS_OF_7X7)
        assert [measure(ORIENTATIONS[name].undo(corners)) for name in OF_A_GRID] == list(
            OF_A_GRID
        ), path


@pytest.mark.parametrize("name", OF_A_GRID[1:])
def test_run_mends_the_order_says_so_and_writes_the_users_own(capsys, caplog, tmp_path, name):
    stored = ORIENTATIONS[name].undo(SCENE)
    np.save(tmp_path / "in.npy", stored[::6, ::6])
    run = ["run", tmp_path / "in.npy", "--model", "vslfafe-small", "-o"]
    run_lfrt(capsys, *run, tmp_path / "mended.mat")
    assert ORIENTATIONS[name].finding in caplog.text
    run_lfrt(capsys, *run, tmp_path / "one.npy", "--select", "1,2")
    run_lfrt(capsys, *run, tmp_path / "ghosts.h5", "--orientation", "as-stored")
    mended, one, ghosts = (
        lfrt.read(tmp_path / n).astype(int) for n in ("mended.mat", "one.npy", "ghosts.h5")
    )
    assert np.abs(mended - stored).mean() < 0.9 * np.abs(ghosts - stored).mean()
    assert np.array_equal(one[0, 0], mended[1, 2])


def test_a_black_corner_is_named(capsys, tmp_path):
    corners = SCENE[::6, ::6].copy()
    corners[1, 0] = 1
    np.save(tmp_path / "in.npy", corners)
    status, _, err = run_lfrt(capsys, "run", tmp_path / "in.npy", "-o", tmp_path / "out")
    assert (status, "bottom left corner view is black" in err) == (1, True)
