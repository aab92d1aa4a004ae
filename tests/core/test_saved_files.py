"""Files as people really save them, and outputs under the names that they really give."""

import subprocess
import sys

import h5py
import numpy as np
import pytest
import tifffile

import lfrt
from lfrt.core.io.atomic import staged
from lfrt.core.io.images import read_image, write_image
from tests.support.commands import WITH_CHECKOUT
from tests.support.networks import pixels

PICTURE = pixels(12, 16, "uint16")[0, 0]
GREY = PICTURE[..., :1]


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (
            np.dstack([PICTURE, GREY]),
            {"photometric": "rgb", "extrasamples": ["unassalpha"]},
            PICTURE,
        ),
        (
            np.dstack([GREY, GREY // 2]),
            {"photometric": "minisblack", "extrasamples": ["unassalpha"]},
            GREY,
        ),
        (PICTURE.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, PICTURE),
        (PICTURE.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}, PICTURE),
        (~GREY[..., 0], {"photometric": "miniswhite"}, GREY),
        (PICTURE, {"compression": "lzw", "byteorder": ">", "tile": (16, 16)}, PICTURE),
        (np.rot90(PICTURE), {"extratags": [(274, "H", 1, 6)]}, PICTURE),
    ],
)
def test_tiff(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(read_image(tmp_path / "a.tif"), expected)


def test_a_ppms_own_white_counts(tmp_path):
    (tmp_path / "a.pnm").write_bytes(
        b"P6\n# ten bits\n16 12\n1023\n" + (PICTURE >> 6).astype(">u2").tobytes()
    )
    assert np.abs(read_image(tmp_path / "a.pnm").astype(int) - PICTURE).max() < 64


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("view_{u}_{v}", (-1, 0, 1), (-1, 0, 1)),
        ("u{u}_v{v}", (-2, 0, 2), (-2, 0, 2)),
        ("{u:+d}_{v:+d}", (-1, 0, 1), (-1, 0, 1)),
        ("view-{u}-{v}", (0, 1, 2), (0, 1, 2)),
        ("row{u}_col{v}", (0,), (0, 1, 2, 3)),
        ("col{v}_row{u}", (0, 1), (0, 1, 2)),
        ("conference_{u}_{v}", (0, 1, 2), (0, 1, 2)),
    ],
)
def test_names(tmp_path, name, rows, columns):
    levels = np.arange(len(rows) * len(columns), dtype=np.uint8).reshape(len(rows), -1)
    for u, v in np.ndindex(levels.shape):
        write_image(
            tmp_path / f"{name.format(u=rows[u], v=columns[v])}.png", np.full((4, 4), levels[u, v])
        )
    for number in range(3):
        write_image(tmp_path / f"calib_{number}.png", np.zeros((4, 4), np.uint8))
    assert np.array_equal(lfrt.read(tmp_path)[:, :, 0, 0, 0], levels)


def test_a_stack_is_refused_or_laid_on_the_given_grid(tmp_path):
    views = pixels(6, 7, side=5)
    np.save(tmp_path / "a.npy", views.reshape(25, 6, 7, 3))
    with pytest.raises(lfrt.Error, match="stack of colour views"):
        lfrt.read(tmp_path / "a.npy")
    assert np.array_equal(lfrt.read(tmp_path / "a.npy", grid=(5, 5)), views)


def test_an_array_inside_a_group(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/LF"], file["other"] = pixels(6, 7), pixels(6, 7, seed=1)
    assert np.array_equal(lfrt.read(tmp_path / "a.h5", key="group/LF"), pixels(6, 7))


@pytest.mark.parametrize("name", ["a.gif", "a.mov", "a.mp4", "a.npz"])
def test_a_files_name_gives_a_file(tmp_path, name):
    lfrt.write(tmp_path / name, pixels(16, 16, side=3))
    assert (tmp_path / name).is_file()


def test_floats_with_white_at_255_are_not_saturated(tmp_path):
    lfrt.write(tmp_path / "a", pixels(6, 7).astype(np.float32))
    assert np.array_equal(lfrt.read(tmp_path / "a") // 257, pixels(6, 7))


@pytest.mark.parametrize(
    "call", [lambda: lfrt.read(None), lambda: lfrt.load(5), lambda: lfrt.write(3, pixels(4, 4))]
)
def test_what_is_no_path_is_named(call):
    with pytest.raises(lfrt.Error, match=r"(None|5|3)\."):
        call()


def test_what_a_kill_left_blocks_nothing_and_is_removed(tmp_path):
    program = (
        "import os, sys, pathlib\nfrom lfrt.core.io.atomic import staged\nwith "
        "staged(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run(
        [sys.executable, "-c", program, tmp_path / "run/state.pt"], env=WITH_CHECKOUT, check=True
    )
    assert len(list((tmp_path / "run").iterdir())) == 1
    with staged(tmp_path / "run") as outer:
        outer.mkdir()
        (outer / "view").touch()
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["view"]
