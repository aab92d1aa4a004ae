import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import lfrt
from lfrt.core.crops import cameras_of
from lfrt.core.grid import CORNERS_OF_7X7, Grid
from lfrt.core.io.files import open_views
from lfrt.core.layouts import from_views, to_views
from lfrt.core.units import parse_bytes
from tests.support.networks import pixels


def save(folder, name, views):
    folder.mkdir(exist_ok=True)
    for u, v in np.ndindex(views.shape[:2]):
        cv2.imwrite(str(folder / name(u, v)), views[u, v, ..., ::-1])


@settings(derandomize=True, max_examples=30, database=None)
@given(st.tuples(*[st.integers(1, 5)] * 4), st.sampled_from(["mosaic", "macpi", "stack"]))
def test_layouts_round_trip(shape, layout):
    views = np.arange(np.prod(shape)).reshape(shape)
    assert (to_views(from_views(views, layout), layout, shape[:2]) == views).all()


@pytest.mark.parametrize("name", ["views", "views.npy"])
@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("uint16", 3), ("uint8", 1)])
def test_round_trip(tmp_path, name, dtype, channels):
    views = pixels(5, 7, dtype, channels, side=3)[:2]
    lfrt.write(tmp_path / name, views)
    back = lfrt.read(str(tmp_path / name))
    assert back.dtype == dtype
    assert np.array_equal(back, views)


def test_floats_are_written_with_sixteen_bits(tmp_path):
    views = pixels(5, 7, "float32") * 1.2
    lfrt.write(tmp_path / "out", views)
    assert (tmp_path / "out/view_01_00.png").is_file()
    np.testing.assert_allclose(lfrt.read(tmp_path / "out") / 65535, views.clip(0, 1), atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        lambda u, v: f"input_Cam{u * 11 + v:03}.png",
        lambda u, v: f"{u + 1}_{v + 1}.PNG",
        lambda u, v: f"IMG_0002_{999 - u * 11 - v}_{u:02}_{v:02}.bmp",
        lambda u, v: f"out_{u:02}_{v:02}_{u - 5.5:.3f}_{-3.25 * v:.3f}_.tif",
        lambda u, v: f"Szene ü 3 view{u * 11 + v}.png",
    ],
)
def test_namings_and_files_lying_beside_the_views(tmp_path, name):
    views = pixels(3, 4, side=11)
    save(tmp_path, name, views)
    save(tmp_path, lambda u, v: f"depth_{u}_{v}.png", views[..., :1])
    for stray in ("preview.png", "parameters.cfg", f"._{name(0, 0)}"):
        (tmp_path / stray).write_text("not a view")
    assert np.array_equal(lfrt.read(tmp_path), views)


def test_alpha_palettes_and_a_view_saved_as_grey(tmp_path):
    views = pixels(4, 5)
    views[0, 0] = views[0, 0, ..., :1]
    for (u, v), mode in zip(np.ndindex(2, 2), ("L", "RGBA", "RGB", "P"), strict=True):
        image = Image.fromarray(views[u, v])
        (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / f"{u}_{v}.png")
    assert np.array_equal(lfrt.read(tmp_path), views)


@pytest.mark.parametrize("layout", ["mosaic", "macpi"])
def test_a_single_image(tmp_path, layout):
    views, path = pixels(4, 5, side=3), tmp_path / "field.png"
    Image.fromarray(from_views(views, layout)).save(path)
    assert np.array_equal(lfrt.read(path, layout=layout, grid=(3, 3)), views)
    with pytest.raises(lfrt.Error, match="--layout"):
        lfrt.read(path)
    with pytest.raises(lfrt.Error, match="does not divide"):
        lfrt.read(path, layout=layout, grid=(7, 7))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "view_01_02.png").unlink(), "lacks the view in row 1, column 2"),
        (lambda f: [p.unlink() for p in f.glob("view_01*")], "only view rows"),
        (lambda f: truncate(f / "view_02_02.png"), "view_02_02.png is not a whole image"),
        (lambda f: (f / "view_02_02.png").write_bytes(b""), "not a whole image"),
        (lambda f: Image.new("RGB", (9, 9)).save(f / "view_00_01.png"), "9x9 uint8, but"),
        (lambda f: save(f, lambda u, v: f"b_{u}_{v}.png", pixels(2, 2, side=4)), "two sets"),
        (lambda f: Image.new("RGB", (7, 6)).save(f / "view_0_1.png"), "are the same view"),
        (lambda f: [p.unlink() for p in f.iterdir()], "holds no images"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, capfd, damage, message):
    lfrt.write(tmp_path, pixels(6, 7, side=4))
    damage(tmp_path)
    with pytest.raises(lfrt.Error, match=message):
        lfrt.read(tmp_path)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((4, 4, 3)), "Save it as"),
        (np.array([[[[None]]]]), "not a whole array file"),
        (np.full((2, 2, 3, 4), np.nan), "NaN"),
        (np.zeros((2, 2, 3, 4), np.int64), "holds int64"),
        (np.zeros((5, 5, 3, 4)), "holds 5x5 views"),
    ],
)
def test_a_bad_array_is_explained(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(lfrt.Error, match=message):
        cameras_of(open_views(tmp_path / "a.npy"), CORNERS_OF_7X7)


def test_commands_take_the_cameras_of_the_central_grid(tmp_path):
    views = np.asfortranarray(pixels(2, 3, ">f8", side=14)[:10])
    np.save(tmp_path / "a.npy", views)
    taken = cameras_of(open_views(tmp_path / "a.npy"), Grid.of(3, 7))
    assert np.array_equal(taken, views[1:8:3, 3:10:3].astype(np.float32))


def test_nothing_is_overwritten_and_nothing_partial_is_left(tmp_path):
    views = pixels(4, 5, "float32")
    lfrt.write(tmp_path / "kept", views)
    with pytest.raises(lfrt.Error, match="overwrites nothing"):
        lfrt.write(tmp_path / "kept", 0 * views)
    views[1, 1, 0, 0] = np.nan
    with pytest.raises(lfrt.Error, match="NaN"):
        lfrt.write(tmp_path / "new", views)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
    assert lfrt.read(tmp_path / "kept").any()


@pytest.mark.parametrize(
    ("text", "count"), [("2GB", 2 * 10**9), ("1.5 gib", 3 * 2**29), ("300M", 3 * 10**8), (77, 77)]
)
def test_amounts_of_memory(text, count):
    assert parse_bytes(text) == count


def test_real_files(shared):
    formats = shared / "data/formats"
    expected = np.load(formats / "expected.npy")
    for layout in ("mosaic", "macpi"):
        assert np.array_equal(
            lfrt.read(formats / f"{layout}.png", layout=layout, grid=(7, 7)), expected
        )
    assert np.array_equal(lfrt.read(formats / "scene_eslf.png")[3:10, 3:10] // 257, expected)
    for folder in (shared / "data/corners").iterdir():
        assert lfrt.read(folder).shape[::4] == (2, 3)
