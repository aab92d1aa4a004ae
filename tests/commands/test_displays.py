"""What `run` and `batch` make to be looked at."""

import re
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from lfrt.core.io import video
from lfrt.core.io.images import read_image
from lfrt.core.metrics import psnr
from tests.support.commands import run_lfrt
from tests.support.folders import contents
from tests.support.stereo import FAR, NEAR, row_of_views

ON_CPU = "--backend", "onnxruntime", "--device", "cpu"
PHOTOGRAPHS = "left.png", "right.png"
ROW = row_of_views()
ON_THE_DISC, ON_THE_WALL = np.s_[48:68, 46:66], np.s_[4:20, 14:40]
STEP = 4 / 6  # of the result, in those of ROW
HLG = video.VideoColour(video.BT2020, 18)


def picture_in(name):
    return read_image(Path(name))


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, view in zip(PHOTOGRAPHS, ROW[[1, 5]], strict=True):
        Image.fromarray(view).save(name)

    def command(name, *arguments, inputs=PHOTOGRAPHS):
        return run_lfrt(capsys, name, *inputs, *arguments, *ON_CPU)

    return command


@pytest.mark.parametrize(
    "options",
    [
        "--to gif --focus 1",
        "--to quilt --quilt 11x6 --aspect 0.5625",
        "--to refocus --focus-at 56,58 --aperture 0.5",
        "--to rgbd --max-side 120",
    ],
)
def test_run_and_batch_write_the_same_file(command, tmp_path, options):
    for name in ("run", "batch"):
        outcome = command(name, "-o", name, *options.split())
        assert (outcome.status, "(near) to" in outcome.err) == (0, True)
    [ran], [batched] = (contents(tmp_path / name).items() for name in ("run", "batch"))
    assert ran[1] == batched[1]
    assert ran[0].endswith("_qs11x6a0.5625.png") == ("quilt" in options)


def test_one_selected_view_is_one_picture_and_may_be_shrunk_first(command):
    command("run", "-o", "a.png", "--select", "0,3", "--max-side", 80)
    truth = cv2.resize(ROW[3], (80, 48), interpolation=cv2.INTER_AREA)
    assert psnr(picture_in("a.png"), truth, 255) > 30


def test_a_loop_shrinks_its_input_and_its_focus_counts_the_inputs_pixels(command, monkeypatch):
    monkeypatch.setattr("lfrt.outputs.displays.Gif.longest_side", 80)
    outcome = command("run", "-o", "a.gif", "--focus", 2)
    assert "of 80x48" in outcome.out
    near, far = map(float, re.findall(r"([\d.]+) \((?:near|far)\)", outcome.err))
    assert (near, far) == pytest.approx((NEAR * STEP, FAR * STEP), abs=0.2)
    with Image.open("a.gif") as loop:
        assert loop.size == (80 - 2 * 3, 48)


@pytest.mark.parametrize("order", [1, -1])
def test_depth_is_a_map_or_a_picture_in_which_near_is_white(command, order):
    run = partial(command, "run", inputs=PHOTOGRAPHS[::order])
    run("--to", "depth", "-o", "a.npy")
    run("--to", "rgbd", "-o", "a.png")
    disparity = order * np.load("a.npy")
    found = [np.median(disparity[place]) for place in (ON_THE_DISC, ON_THE_WALL)]
    assert found == pytest.approx((NEAR * STEP, FAR * STEP), abs=0.1)
    picture, depth = np.split(picture_in("a.png"), 2, 1)
    assert psnr(picture, ROW[3], 255) > 31
    assert np.median(depth[ON_THE_DISC]) > 200 > 55 > np.median(depth[ON_THE_WALL])


def test_focus_at_makes_that_pixel_sharp(command):
    def sharpness(pixel):
        command("run", "--refocus", "--focus-at", pixel, "-o", f"{pixel}.png")
        made = picture_in(f"{pixel}.png")
        return np.array([psnr(made[at], ROW[3][at], 255) for at in (ON_THE_DISC, ON_THE_WALL)])

    disc, wall = sharpness("56,58") - sharpness("26,12")
    assert disc > 5 > -5 > wall


def test_a_guess_about_near_is_said_and_near_overrides_it(command):
    Image.fromarray(np.roll(ROW[1], 6, 1)).save("right.png")
    said = command("run", "--to", "sbs", "--focus", 0, "-o", "a.png").err
    near = re.search(r"is a guess.*--near (-?1)", said, re.DOTALL)[1]
    told = command("run", "--to", "sbs", "--focus", 0, "-o", "b.png", "--near", near)
    assert "is a guess" not in told.err
    assert np.array_equal(
        np.split(picture_in("a.png"), 2, 1), np.split(picture_in("b.png"), 2, 1)[::-1]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("-o a.gif --aperture 0.5", "--aperture is for refocus"),
        ("-o a.gif --focus 1 --focus-at 3,4", "Give one"),
        ("-o a.gif --focus-at 170,4", "outside views of 160x96"),
        ("-o a.gif --to quilt", "cannot hold --to quilt"),
        ("-o a.png --to quilt --near 0", "1 or -1"),
        ("-o a.png --to sbs --select 0,1", "Select that many"),
        ("-o a.png", "Say what it shows"),
    ],
)
def test_what_cannot_be_shown_is_refused(command, tmp_path, options, words):
    outcome = command("run", *options.split())
    assert (outcome.status, words in outcome.err) == (1, True)
    assert tuple(sorted(path.name for path in tmp_path.iterdir())) == PHOTOGRAPHS


@pytest.mark.parametrize("colour", [video.SRGB, HLG])
def test_a_take_is_one_side_by_side_video_with_its_sound_and_colour(command, colour):
    with av.open("take.mov", "w") as container:
        stream = container.add_stream("libx264", 4, {"crf": "8"}, width=320, height=96)
        stream.codec_context.pix_fmt = "yuv420p10le" if colour.is_hdr else "yuv420p"
        stream.codec_context.color_primaries, stream.codec_context.color_trc = colour
        track = container.add_stream("pcm_s16le", 48000, layout="mono")
        tone = np.sin(np.arange(24000, dtype="f4") / 8)[None] / 2
        sound = av.AudioFrame.from_ndarray(tone, "flt", "mono")
        sound.sample_rate, sound.pts = 48000, 0
        container.mux(track.encode(sound))
        for frame in [*map(av.VideoFrame.from_ndarray, [np.hstack(ROW[[5, 1]])] * 2), None]:
            container.mux(stream.encode(frame))
    options = "-o", "a.mp4", "--to", "sbs", "--focus", 0, "--select", "0,0", "0,3"
    assert not command("run", *options, inputs=["take.mov"]).status

    index = video.index_of(path := Path("a.mp4"))
    assert (index.colour, index.depth, len(index.seconds)) == (colour, 8 + 2 * colour.is_hdr, 2)
    frame = video.Reader(path, index).frame(1)
    # The right eye came first, and the left one must.
    assert psnr(frame / np.iinfo(frame.dtype).max, np.hstack(ROW[[3, 5]]) / 255) > 29
    with av.open("a.mp4") as container:
        heard = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    assert heard.std() == pytest.approx(tone.std(), 0.05)
