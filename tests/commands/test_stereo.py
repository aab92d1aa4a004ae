"""Stereo pairs and rows, in the files that their cameras write."""

from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import lfrt
from lfrt.core.io.video import video_writer
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from tests.support.commands import run_lfrt
from tests.support.stereo import row_of_views

ON_CPU = "--backend", "onnxruntime", "--device", "cpu"
ROW = row_of_views(160, 224)


def saved(path, *pictures, **settings):
    first, *others = map(Image.fromarray, pictures)
    first.save(path, **({"save_all": True, "append_images": others} if others else {}), **settings)
    return path


def on_film(pictures):
    return np.hstack(
        [np.pad(each, ((9, 7), (5, 4), (0, 0)), constant_values=8) for each in pictures]
    )


@pytest.mark.parametrize(
    ("cameras", "pack"),
    [([1, 5], np.hstack), ([1, 5], np.vstack), ([0, 3, 6], on_film), ([0, 2, 4, 6], on_film)],
)
def test_the_cameras_of_one_image_are_found(tmp_path, cameras, pack):
    assert np.array_equal(
        lfrt.read(saved(tmp_path / "a.png", pack(list(ROW[cameras])))), ROW[None, cameras]
    )


def test_an_ordinary_picture_and_a_square_mosaic_are_not_guessed(tmp_path):
    for seed in range(16, 28):
        with pytest.raises(lfrt.Error, match="Give its layout"):
            lfrt.read(saved(tmp_path / "a.png", generate(seed, 160, 320, 1)[0, 0]))
    with pytest.raises(lfrt.Error, match="--grid 2x2"):
        lfrt.read(saved(tmp_path / "a.png", np.tile(ROW[0], (2, 2, 1))))


def test_an_mpo_gives_its_cameras_and_not_its_preview(tmp_path):
    path = saved(tmp_path / "a.mpo", ROW[1], ROW[1, ::4, ::4], ROW[5], quality=95)
    assert psnr(lfrt.read(path), ROW[None, [1, 5]], 255) > 33
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(lfrt.Error, match="not a whole"):
        lfrt.read(path)


@pytest.mark.parametrize("for_flat_screens", [[], [ROW[3]], [ROW[3].repeat(2, 0).repeat(2, 1)]])
def test_a_spatial_heic_gives_its_two_cameras(tmp_path, for_flat_screens):
    file = pytest.importorskip("pillow_heif").HeifFile()
    for picture in (*for_flat_screens, ROW[1], ROW[5]):
        file.add_from_pillow(Image.fromarray(picture))
    file.save(path := tmp_path / "IMG_0001.HEIC", quality=90)
    assert psnr(lfrt.read(path), ROW[None, [1, 5]], 255) > 33
    path.write_bytes(path.read_bytes()[:-9000])
    with pytest.raises(lfrt.Error, match="not a whole"):
        lfrt.read(path)


def test_left_and_right_of_slightly_different_sizes(tmp_path):
    saved(tmp_path / "IMG_R.png", ROW[5, 1:-1])
    saved(tmp_path / "IMG_L.png", ROW[1, :, 1:-1])
    assert np.array_equal(lfrt.read(tmp_path), ROW[None, [1, 5], 1:-1, 1:-1])


def test_run_takes_its_model_from_the_input(capsys, tmp_path):
    source = saved(tmp_path / "pair.png", np.hstack(ROW[[1, 5]]))
    outcome = run_lfrt(capsys, "run", source, "-o", tmp_path / "a.npy", "--span", 1.5, *ON_CPU)
    assert "Running pair" in outcome.out
    assert psnr(np.load(tmp_path / "a.npy")[0, 1:6], ROW[1:6], 255) > 33


def test_four_cameras_that_lie_in_a_row_are_put_in_order(capsys, tmp_path):
    files = [saved(tmp_path / f"{n}.png", ROW[view]) for n, view in enumerate((0, 4, 2, 6))]
    outcome = run_lfrt(capsys, "run", *files, "-o", tmp_path / "a.npy", "--views", "1x4", *ON_CPU)
    assert "lie in one row" in outcome.err
    assert np.array_equal(np.load(tmp_path / "a.npy")[0], ROW[::2])


def test_cameras_above_each_other_are_named(capsys, tmp_path):
    files = [saved(tmp_path / f"{view}.png", ROW[view].swapaxes(0, 1)) for view in (1, 5)]
    assert "one above the other" in run_lfrt(capsys, "run", *files, "-o", tmp_path / "out").err


@pytest.mark.parametrize("pack", [np.hstack, np.vstack, None])
def test_batch_takes_stereo_video(capsys, tmp_path, pack):
    (tmp_path / "take").mkdir()
    pictures = {"both": pack(ROW[[1, 5]])} if pack else {"left": ROW[1], "right": ROW[5]}
    for name, picture in pictures.items():
        with video_writer(tmp_path / f"take/{name}.mp4", Fraction(25)) as add:
            add(picture, 0)
            add(picture, 0.04)
    run_lfrt(capsys, "batch", tmp_path / "take", "-o", tmp_path / "out", "--to", "npy", *ON_CPU)
    made = np.load(tmp_path / "out/take_npy/frame_000001.npy")
    assert psnr(made[0, 3], ROW[3], 255) > 29
