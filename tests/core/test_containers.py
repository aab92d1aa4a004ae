import contextlib
import struct
import zlib

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import io

import lfrt
from lfrt.core.crops import cameras_of, luma_of
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.io import containers, naming
from lfrt.core.io.files import open_views
from lfrt.core.layouts import from_views
from lfrt.runtime.bundle.folder import SHIPPED
from lfrt.runtime.bundle.manifest import parse_manifest
from tests.support.networks import pixels

SEEDED = settings(derandomize=True, max_examples=25, database=None, deadline=None)
VIEWS = np.arange(2 * 5 * 7 * 11 * 3, dtype=np.uint16).reshape(2, 5, 7, 11, 3)


@SEEDED
@given(
    st.tuples(*[st.integers(1, 6)] * 4, st.sampled_from([1, 3])),
    st.sampled_from(["uint8", "uint16"]),
    st.sampled_from(["folder", "a.npy", "a.MAT", "a.h5", "a.png", "a.tif"]),
    st.sampled_from(["mosaic", "macpi"]),
)
def test_round_trips(tmp_path_factory, shape, dtype, name, layout):
    views = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    path = tmp_path_factory.mktemp("round") / name
    lfrt.write(path, views, layout=layout, image_format="tif")
    assert np.array_equal(lfrt.read(path, layout=layout, grid=shape[:2]), views)


def test_all_sixteen_bit_levels_survive(tmp_path):
    views = np.arange(3 * 2**16).astype(np.uint16).reshape(2, 2, 128, 128, 3)
    lfrt.write(tmp_path / "views", views)
    assert np.array_equal(lfrt.read(tmp_path / "views"), views)
    with pytest.raises(lfrt.Error, match="only 8 bits"):
        lfrt.write(tmp_path / "narrow", views, image_format="bmp")


def test_five_different_axes_in_each_container(tmp_path, monkeypatch):
    io.savemat(tmp_path / "classic.mat", {"scene": VIEWS, "note": 3})
    for name, array in (("python.h5", VIEWS), ("matlab.h5", VIEWS.T)):
        with h5py.File(tmp_path / name, "w") as file:
            file["views"] = array
    monkeypatch.setattr(containers, "CLASSIC_MAT_BYTES", 0)
    lfrt.write(tmp_path / "v73.mat", VIEWS)
    assert io.matlab.matfile_version(tmp_path / "v73.mat") == (2, 0)
    for path in tmp_path.iterdir():
        assert np.array_equal(lfrt.read(path), VIEWS), path


def test_an_eslf_holds_the_views_in_its_centre(tmp_path):
    views = pixels(5, 6, "uint16", side=7)
    lfrt.write(tmp_path / "a_eslf.png", views)
    assert np.array_equal(
        cameras_of(open_views(tmp_path / "a_eslf.png"), CORNERS_OF_7X7), views[::6, ::6]
    )


def test_basiclfsr_names_its_grid_only_in_the_folder(tmp_path):
    low, high = (pixels(4 * s, 6 * s, "float32", side=5)[..., 0] for s in (1, 2))
    path = tmp_path / "SR_5x5_2x/EPFL/scene.h5"
    path.parent.mkdir(parents=True)
    with h5py.File(path, "w") as file:
        file["Lr_SAI_y"], file["Hr_SAI_y"] = (from_views(v, "mosaic").T for v in (low, high))
    assert np.array_equal(lfrt.read(path), low)
    assert np.array_equal(lfrt.read(path, key="Hr_SAI_y"), high)
    with pytest.raises(lfrt.Error, match="--grid"):
        lfrt.read(path.rename(tmp_path / "scene.h5"))
    assert np.array_equal(lfrt.read(tmp_path / "scene.h5", grid=(5, 5)), low)


def test_two_light_fields_in_a_file_need_a_key(tmp_path):
    io.savemat(tmp_path / "a.mat", {"left": VIEWS, "right": VIEWS + 1})
    with pytest.raises(lfrt.Error, match=r"left, right.*--key"):
        lfrt.read(tmp_path / "a.mat")
    assert np.array_equal(lfrt.read(tmp_path / "a.mat", key="right"), VIEWS + 1)


def test_a_file_cannot_reach_into_another(tmp_path):
    lfrt.write(tmp_path / "other.h5", VIEWS)
    with h5py.File(tmp_path / "linked.h5", "w") as file:
        file["LF"] = h5py.ExternalLink(tmp_path / "other.h5", "LF")
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file.create_dataset("LF", (2, 2, 5, 6), "u1", external=[(tmp_path / "other.h5", 0, 120)])
    for name, message in (("linked.h5", "no array"), ("raw.h5", "in other files")):
        with pytest.raises(lfrt.Error, match=message):
            lfrt.read(tmp_path / name)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((40, 40, 99, 99, 3), "32 a side"),
        ((2, 2, 20000, 9, 3), "16384"),
        ((32, 32, 9000, 9000, 3), "64GB"),
    ],
)
def test_past_a_limit_nothing_is_allocated(tmp_path, shape, message):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("LF", shape, "u2", chunks=True)
    with pytest.raises(lfrt.Error, match=message):
        lfrt.read(tmp_path / "huge.h5")


def test_an_image_past_the_limit(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    parts = map(chunk, (header, b"IDAT" + zlib.compress(b"0"), b"IEND"))
    (tmp_path / "a_eslf.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    with pytest.raises(lfrt.Error, match="past the limit"):
        lfrt.read(tmp_path / "a_eslf.png")


@settings(SEEDED, max_examples=200)
@given(st.sets(st.from_regex(r"(view_|a|)[0-9_٣.-]{0,6}", fullmatch=True), max_size=9))
def test_any_file_names_give_a_grid_or_an_error(names):
    with contextlib.suppress(lfrt.Error):
        rows = naming.arrange(SHIPPED, [SHIPPED / f"x{name}.png"[1:] for name in names], None)
        assert len({file for row in rows for file in row}) == len(rows) * len(rows[0])


@settings(SEEDED, max_examples=100)
@given(st.integers(0, 3000), st.binary(max_size=3), st.integers(0, 3))
def test_any_damage_to_a_manifest_is_an_error_or_harmless(place, noise, removed):
    whole = (SHIPPED / "guided/manifest.json").read_bytes()
    with contextlib.suppress(lfrt.Error):
        parsed = parse_manifest(whole[:place] + noise + whole[place + removed :], "")
        assert parsed == parse_manifest(whole, "")


@pytest.mark.parametrize("name", ["a.npy", "a.mat", "a.h5", "a_eslf.png"])
def test_a_torn_file_is_an_error(tmp_path, name):
    lfrt.write(tmp_path / name, VIEWS)
    whole = (tmp_path / name).read_bytes()
    for length in np.linspace(0, len(whole) - 20, 12, dtype=int):
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(lfrt.Error):
            lfrt.read(tmp_path / name)


def test_the_fields_own_containers(shared):
    formats = shared / "data/formats"
    expected = np.load(formats / "expected.npy")
    np.testing.assert_allclose(lfrt.read(formats / "classic_double.mat") * 255, expected, atol=1e-6)
    assert np.array_equal(lfrt.read(formats / "v73_uint16.mat") // 257, expected)
    np.testing.assert_allclose(
        lfrt.read(formats / "distgasr_test.h5"), luma_of(expected), atol=1e-5
    )
