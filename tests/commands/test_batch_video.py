from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import lfrt
from lfrt.core.io import video
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from tests.support.commands import run_lfrt
from tests.support.folders import contents

QUICK = ("--model", "vslfafe-small", "--backend", "onnxruntime", "--device", "cpu")
RATE = Fraction(30000, 1001)


def frames_of(path):
    index = video.index_of(path)
    return np.stack(list(video.read_frames(path, index, range(len(index.times)))))


@pytest.fixture
def take(tmp_path):
    scene, folder = generate(3, 32, 64)[::6, ::6].reshape(4, 32, 64, 3), tmp_path / "takes/walk"
    folder.mkdir(parents=True)
    for number, camera in zip((8, 9, 10, 11), scene, strict=True):
        with video.video_writer(folder / f"cam{number}.mp4", RATE) as add:
            for left in range(0, 21, 3):
                add(camera[:, left : left + 40])
    return folder


def test_a_take_becomes_each_frames_views_and_segments_are_the_same(capsys, take, tmp_path):
    cameras = np.stack([frames_of(take / f"cam{n}.mp4") for n in (8, 9, 10, 11)], 1)
    for name, more in (("whole", []), ("cut", ["--segment", 3])):
        run_lfrt(capsys, "batch", take.parent, "-o", tmp_path / name, "--to", "npy", *QUICK, *more)
    whole, cut = (
        {name.split("/")[1]: data for name, data in contents(tmp_path / each).items()}
        for each in ("whole", "cut")
    )
    assert whole == cut
    assert len(whole) == 7
    with lfrt.load("vslfafe-small", backend="onnxruntime", device="cpu") as engine:
        expected = engine(list(cameras[5]))
    assert np.array_equal(np.load(tmp_path / "cut/walk_000003_npy/frame_000005.npy"), expected)


def test_videos_of_chosen_views_and_of_a_quilt(capsys, take, tmp_path):
    files = [take / f"cam{n}.mp4" for n in (8, 9, 10, 11)]
    for more in (["video", "--select", "0,0", "3,3"], ["quilt"]):
        assert not run_lfrt(
            capsys, "batch", *files, "-o", tmp_path / "out", *QUICK, "--to", *more
        ).status
    corner = tmp_path / "out/cam_video/view_00_00.mp4"
    assert video.index_of(corner).rate == RATE
    assert psnr(frames_of(corner), frames_of(files[0]), 255) > 32
    assert frames_of(tmp_path / "out/cam_qs7x1a1.25.mp4").shape == (7, 32, 280, 3)


def test_a_scene_becomes_an_orbit(capsys, tmp_path):
    lfrt.write(tmp_path / "odd", generate(0, 21, 23)[::6, ::6])
    run_lfrt(capsys, "batch", tmp_path / "odd", "-o", tmp_path / "out", "--to", "video", *QUICK)
    assert frames_of(tmp_path / "out/odd.mp4").shape == (48, 21, 23, 3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("short", "not in step"), ("gone", "3 videos"), ("torn", "cam9.mp4"), ("list", "cam9.mp4")],
)
def test_a_bad_take_is_named_and_leaves_nothing(capsys, take, tmp_path, fault, message):
    file = take / "cam9.mp4"
    if fault == "short":
        with video.video_writer(file, RATE) as add:
            add(np.zeros((32, 40, 3), np.uint8))
    elif fault == "gone":
        file.unlink()
    else:
        listing = b"ffconcat version 1.0\nfile cam8.mp4\n"
        file.write_bytes(file.read_bytes()[:900] if fault == "torn" else listing)
    outcome = run_lfrt(capsys, "batch", take, "-o", tmp_path / "out", *QUICK)
    assert (outcome.status, contents(tmp_path / "out")) == (1, {})
    assert message in outcome.err


def test_colours_survive_and_are_tagged_as_they_were_converted(tmp_path):
    red = np.full((16, 16, 3), (200, 30, 40), np.uint8)
    with video.video_writer(tmp_path / "red.mp4", RATE) as add:
        add(red)
    with av.open(tmp_path / "red.mp4") as container:
        [frame] = container.decode(video=0)
    assert (
        abs(int(frame.to_ndarray()[0, 0]) - (16 + 219 / 255 * red[0, 0] @ (0.2126, 0.7152, 0.0722)))
        < 1.5
    )
    assert np.abs(frames_of(tmp_path / "red.mp4").astype(int) - red).max() <= 3


def test_a_phones_turned_ten_bit_video_reads_upright_and_deep(tmp_path):
    picture = np.zeros((16, 32, 3), np.uint8)
    picture[:8, :8] = 255
    with av.open(tmp_path / "phone.mov", "w") as container:
        stream = container.add_stream("libx264", 30, width=32, height=16, pix_fmt="yuv420p10le")
        stream.set_display_rotation(-90)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(picture)), *stream.encode()])
    [frame] = frames_of(tmp_path / "phone.mov")
    upright = cv2.rotate(picture, cv2.ROTATE_90_CLOCKWISE)
    assert frame.dtype == np.uint16
    assert np.array_equal(frame > 2**15, upright > 0)
