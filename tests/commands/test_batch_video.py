from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

import lfrt
from lfrt.core.io import video
from lfrt.core.io.takes import Take
from lfrt.core.metrics import psnr
from lfrt.core.scenes.generator import generate
from tests.support.commands import run_lfrt
from tests.support.folders import contents

QUICK = ("--model", "vslfafe-small", "--backend", "onnxruntime", "--device", "cpu")
RATE = Fraction(30000, 1001)


def frames_of(path):
    index = video.index_of(path)
    return np.stack(list(map(video.Reader(path, index).frame, range(len(index.seconds)))))


@pytest.fixture
def take(tmp_path):
    scene, folder = generate(3, 32, 64)[::6, ::6].reshape(4, 32, 64, 3), tmp_path / "takes/walk"
    folder.mkdir(parents=True)
    for number, camera in zip((8, 9, 10, 11), scene, strict=True):
        with video.video_writer(folder / f"cam{number}.mp4", RATE) as add:
            for left in range(0, 21, 3):
                add(camera[:, left : left + 40], left / 3 / RATE)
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
    options = "--to", "video", "--focus", 0, *QUICK
    run_lfrt(capsys, "batch", tmp_path / "odd", "-o", tmp_path / "out", *options)
    assert frames_of(tmp_path / "out/odd.mp4").shape == (3 * 24, 20, 22, 3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("slow", "not in step"), ("gone", "3 videos"), ("torn", "cam9.mp4"), ("list", "cam9.mp4")],
)
def test_a_bad_take_is_named_and_leaves_nothing(capsys, take, tmp_path, fault, message):
    file = take / "cam9.mp4"
    if fault == "slow":
        with video.video_writer(file, RATE / 2) as add:
            for number in range(4):
                add(np.zeros((32, 40, 3), np.uint8), 2 * number / RATE)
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
        add(red, 0)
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


def encode(path, pictures, codec="libx264", rate=30, ticks=None, **options):
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        height, width = pictures[0].shape[:2]
        stream = container.add_stream(codec, rate, options, width=width, height=height)
        for number, picture in zip(ticks or range(len(pictures)), pictures, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
            frame.pts, frame.time_base = number, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def panning(count=12):
    """(camera, frame, H, W, 3)"""
    scene = generate(3, 48, 64 + 2 * count)[::6, ::6].reshape(4, 48, -1, 3)
    return np.stack([scene[:, :, 2 * n :][:, :, :64] for n in range(count)], 1)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("open.mp4", "libx265", {"x265-params": "keyint=6:open-gop=1:bframes=3:log-level=none"}),
        ("open.mkv", "libx264", {"x264-params": "keyint=6:open-gop=1"}),
        ("reordered.avi", "libx264", {"g": "6"}),
        ("stream.mts", "libx264", {"g": "6"}),
        ("raw.h264", "libx264", {"g": "6"}),
    ],
)
def test_any_frames_of_any_container_are_those_of_the_whole(tmp_path, name, codec, options):
    path = encode(tmp_path / name, panning(30)[0], codec, **options)
    with av.open(path) as container:
        whole = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    reader = video.Reader(path, video.index_of(path))
    for wanted in (range(11, 22), range(23, 30), [2, 2, 28], [17]):
        assert np.array_equal(list(map(reader.frame, wanted)), whole[wanted])


def test_cameras_are_paired_by_time_and_the_timing_is_kept(capsys, tmp_path):
    for camera, pictures in enumerate(panning()):
        ticks = [n for n in range(12) if n != {0: 3, 2: 8}.get(camera)]
        encode(
            tmp_path / f"take/{camera}.mp4",
            pictures[ticks],
            rate=RATE if camera == 1 else 30,
            ticks=ticks,
        )
    outcome = run_lfrt(
        capsys,
        "batch",
        tmp_path / "take",
        "-o",
        tmp_path / "out",
        "--to",
        "video",
        "--select",
        "6,6",
        *QUICK,
    )
    assert "0.mp4 lacks frame 3; 2.mp4 lacks frame 8" in outcome.err
    made, kept = (
        tmp_path / "out/take_video/view_06_06.mp4",
        [n for n in range(12) if n not in (3, 8)],
    )
    assert np.allclose(video.index_of(made).seconds, np.divide(kept, 30), atol=2e-3)
    assert psnr(frames_of(made), frames_of(tmp_path / "take/3.mp4")[kept], 255) > 32


@pytest.mark.parametrize(
    ("fault", "named"), [("dies", "shows no picture"), ("freezes", "is frozen")]
)
def test_a_camera_that_fails_is_named_with_its_frames(capsys, tmp_path, fault, named):
    cameras = panning()
    cameras[2, 7:] = 0 if fault == "dies" else cameras[2, 6]
    for corner, pictures in zip(
        ("top-left", "top-right", "bottom-left", "bottom-right"), cameras, strict=True
    ):
        encode(tmp_path / f"take/{corner}.mp4", pictures)
    arguments = (
        "batch",
        tmp_path / "take",
        "-o",
        tmp_path / "out",
        "--to",
        "npy",
        "--select",
        "0,6",
        *QUICK,
    )
    outcome = run_lfrt(capsys, *arguments, "--segment", 6)
    assert (outcome.status, len(contents(tmp_path / "out"))) == (1, 6)
    assert f"bottom-left.mp4 {named} in frames 7 to 11" in outcome.err
    assert (
        psnr(np.load(tmp_path / "out/take_000000_npy/frame_000002.npy")[0, 0], cameras[1, 2], 255)
        > 28
    )


def test_one_video_may_hold_all_four_cameras(capsys, tmp_path):
    cameras = panning(2)
    encode(
        tmp_path / "quad.mp4",
        [np.vstack([np.hstack(each[:2]), np.hstack(each[2:])]) for each in cameras.swapaxes(0, 1)],
    )
    run_lfrt(
        capsys,
        "batch",
        tmp_path / "quad.mp4",
        "-o",
        tmp_path / "out",
        "--to",
        "npy",
        "--layout",
        "mosaic",
        *QUICK,
    )
    assert psnr(np.load(tmp_path / "out/quad_npy/frame_000001.npy")[6, 0], cameras[2, 1], 255) > 26


@pytest.mark.parametrize(
    ("height", "shares"), [(720, (0.2126, 0.7152, 0.0722)), (480, (0.299, 0.587, 0.114))]
)
def test_untagged_video_is_read_as_a_player_reads_it(tmp_path, height, shares):
    red = np.array([200, 30, 40])
    luma = red @ shares
    levels = (
        16 + luma * 219 / 255,
        *(128 + (red[c] - luma) / (2 - 2 * shares[c]) * 224 / 255 for c in (2, 0)),
    )
    planes = np.uint8(np.rint(levels))[:, None, None] * np.ones((height, 640), np.uint8)
    with av.open(tmp_path / "plain.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=640, height=height, pix_fmt="yuv444p")
        container.mux(
            [*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")), *stream.encode()]
        )
    assert np.abs(frames_of(tmp_path / "plain.mp4")[0, 9, 9] - red).max() <= 3


def batch_of(capsys, folder, *more):
    """The top right view of each frame, by its number, and what the command said."""
    out = folder.with_name("out")
    outcome = run_lfrt(capsys, "batch", folder, "-o", out, "--to", "npy", "--select", "0,6", *more)
    return {int(f.stem[-6:]): np.load(f)[0, 0] for f in out.rglob("frame*.npy")}, outcome


def test_a_camera_that_starts_late_is_paired_on_the_same_clock(capsys, tmp_path):
    cameras = panning(40)
    for camera, pictures in enumerate(cameras):
        ticks = range(33 * (camera == 1), 40)
        encode(tmp_path / f"take/{camera}.mkv", pictures[ticks], ticks=ticks)
    made, outcome = batch_of(capsys, tmp_path / "take", *QUICK)
    assert "1.mkv lacks frames 0 to 32" in outcome.err
    assert sorted(made) == list(range(33, 40))
    assert psnr(made[35], cameras[1, 35], 255) > 28


def moving_patch(scene, count):
    """(camera, frame, H, W, 3): a still scene, which a patch crosses at an uneven pace."""
    cameras = np.repeat(scene[::6, ::6, :96, :128].reshape(4, 1, 96, 128, 3), count, 1)
    for number, left in enumerate(np.cumsum(np.random.default_rng(0).integers(2, 8, count))):
        cameras[:, number, 30:62, left : left + 32] = 255 - scene[3, 3, 100:132, 100:132]
    return cameras


def test_a_camera_that_is_out_of_step_is_named_and_paired(capsys, scene, tmp_path):
    cameras = moving_patch(scene, 17)
    for camera, pictures in enumerate(cameras):
        encode(tmp_path / f"take/{camera}.mp4", pictures[3 * (camera == 1) :][:14], crf="12")
    made, outcome = batch_of(capsys, tmp_path / "take", *QUICK)
    assert "1.mp4 is 3 frames ahead" in outcome.err
    assert psnr(made[8], cameras[1, 8], 255) > 30


def test_flicker_is_matched_in_each_frame(capsys, scene, tmp_path):
    cameras = moving_patch(scene, 4)
    gains = 1 + 0.06 * (np.array([[1, -1, 1, -1], [-1, 1, 1, -1]] * 2).T)
    for camera, pictures in enumerate(np.uint8((cameras.T * gains.T).T.clip(0, 255))):
        encode(tmp_path / f"take/{camera}.mp4", pictures, crf="12")
    made, outcome = batch_of(capsys, tmp_path / "take", "--backend", "onnxruntime")
    assert (outcome.status, "ghosts" in outcome.err) == (0, False)
    assert np.ptp([made[number][70:].mean() for number in range(4)]) < 2


def test_each_segment_keeps_its_own_stretch_of_sound(capsys, tmp_path):
    rising = np.sin(np.arange(44100 * 2, dtype="f4") / 8) * np.linspace(
        0, 0.8, 44100 * 2, dtype="f4"
    )
    (tmp_path / "take").mkdir()
    for camera, pictures in enumerate(panning(8)):
        with av.open(tmp_path / f"take/{camera}.mov", "w") as container:
            stream = container.add_stream("libx264", 4, width=64, height=48)
            if camera == 2:
                track = container.add_stream("pcm_s16le", 44100, layout="mono")
                sound = av.AudioFrame.from_ndarray(rising[None], "flt", "mono")
                sound.sample_rate, sound.pts = 44100, 0
                container.mux(track.encode(sound))
            for picture in [*map(av.VideoFrame.from_ndarray, pictures), None]:
                container.mux(stream.encode(picture))
    options = "--to", "quilt", "--segment", 6, *QUICK
    run_lfrt(capsys, "batch", tmp_path / "take", "-o", tmp_path / "out", *options)
    stretches = np.split(rising, [44100 * 3 // 2])
    for path, expected in zip(sorted(tmp_path.glob("out/*.mp4")), stretches, strict=True):
        with av.open(path) as container:
            heard = np.hstack([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
        assert len(heard) / 48000 == pytest.approx(len(expected) / 44100, abs=0.03)
        assert heard.std() == pytest.approx(expected.std(), 0.05)


def test_other_segments_leave_no_stale_one(capsys, take, tmp_path):
    for frames in (2, 4):
        options = "--to", "quilt", "--segment", frames, *QUICK
        run_lfrt(capsys, "batch", take, "-o", tmp_path / "out", *options)
    assert [len(frames_of(path)) for path in sorted(tmp_path.glob("out/*.mp4"))] == [4, 3]


def test_a_mirrored_video_with_wide_pixels_reads_as_a_player_shows_it(tmp_path):
    picture = np.zeros((16, 16, 3), np.uint8)
    picture[:8, :8] = 255
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("libx264", 30, width=16, height=16)
        stream.set_display_rotation(0, hflip=True)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(picture)), *stream.encode()])
    assert np.array_equal(frames_of(tmp_path / "a.mov")[0] > 128, picture[:, ::-1].repeat(2, 1) > 0)


def test_segments_of_a_raw_stream_decode_each_frame_once(monkeypatch, tmp_path):
    path = encode(tmp_path / "raw.h264", panning(30)[0])
    decoded, counted = video._decoded, []

    def counting(*arguments):
        for frame in decoded(*arguments):
            counted.append(frame)
            yield frame

    monkeypatch.setattr(video, "_decoded", counting)
    take = Take([path], (2, 2), "mosaic")
    for first in range(0, 30, 3):
        assert len(list(take.read(range(first, first + 3)))) == 3
    assert len(counted) == 30
