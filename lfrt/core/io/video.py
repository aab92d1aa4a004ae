"""Video files, through PyAV."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import as_bytes
from lfrt.core.errors import Error, brief, require

RAW_STREAMS = (".h264", ".264", ".h265", ".265", ".hevc")
SUFFIXES = (
    ".avi",
    ".m2ts",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mts",
    ".mxf",
    ".ts",
    ".webm",
    *RAW_STREAMS,
)
# A file that is really a playlist could otherwise make FFmpeg open other files, or the network.
CONTAINERS = {
    "format_whitelist": "avi,h264,hevc,matroska,mov,mpegts,mxf",
    "protocol_whitelist": "file",
}
BT709, UNTAGGED = 1, 2
LARGEST_SD = (576, 1279)  # height and width. Players take a larger untagged video for BT.709.
QUALITY = {"crf": "16", "preset": "veryfast"}
TICK = Fraction(1, 90_000)


class Index(NamedTuple):
    rate: Fraction
    seconds: list[float]  # at which each frame is shown, in that order
    stamps: list[int] | None  # the frames' own, if they can be told apart by them
    keyframes: list[tuple[int, int]]  # each one's frame number, and its packet's


def pyav() -> Any:
    return require("av", "video", "Video")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    av = pyav()
    try:
        with av.open(str(path.resolve()), container_options=CONTAINERS) as container:
            yield container, container.streams.video[0]
    except (av.FFmpegError, IndexError) as error:
        raise Error(f"{path} is not a whole video ({brief(error)}). Copy it again.") from error


def index_of(path: Path) -> Index:
    """From the packets alone, without decoding."""
    with _opened(path) as (container, stream):
        packets = [
            (p.pts, p.dts, p.is_keyframe, p.is_discard) for p in container.demux(stream) if p.size
        ]
        rate, unit, kind = (
            stream.guessed_rate or stream.average_rate or Fraction(25),
            stream.time_base,
            container.format.name,
        )
    shown = [packet for packet in packets if not packet[3]]
    stamps = sorted({pts for pts, *_ in shown if pts is not None})
    # AVI and raw streams stamp their frames in the order of decoding, or not at all.
    if kind in ("avi", "h264", "hevc") or len(stamps) < len(shown):
        ticks = [dts for _, dts, *_ in shown]
        steady = kind != "avi" or None in ticks
        seconds = [
            float(n / rate if steady else (tick - ticks[0]) * unit) for n, tick in enumerate(ticks)
        ]
        return Index(rate, seconds, None, [])
    keyframes = [
        (bisect.bisect_left(stamps, pts), n) for n, (pts, _, key, _) in enumerate(packets) if key
    ]
    # Elsewhere, a late start is real: that camera missed the first frames. Here it is the clock's.
    origin = stamps[0] if stamps and (kind in ("mpegts", "mxf") or abs(stamps[0] * unit) > 1) else 0
    return Index(rate, [float((stamp - origin) * unit) for stamp in stamps], stamps, keyframes)


def read_frames(path: Path, index: Index, wanted: Sequence[int]) -> Iterator[NDArray[Any]]:
    """These frames, whose numbers never fall, as upright RGB; in 16 bits if the video has over
    8."""
    with _opened(path) as (container, stream):
        frames, reached, pixels = _numbered(container, stream, index, wanted), -1, None
        for number in wanted:
            while reached < number:
                reached, frame = next(frames, (len(index.seconds), None))
                pixels = None
            if frame is None or reached != number or frame.is_corrupt:
                raise Error(f"{path} is damaged at frame {number}. Copy it again.")
            yield (pixels := _rgb(frame) if pixels is None else pixels)


def _numbered(
    container: Any, stream: Any, index: Index, wanted: Sequence[int]
) -> Iterator[tuple[int, Any]]:
    """It never seeks, since a seek may land anywhere. It reads every packet, and decodes from the
    keyframe before last, because a frame may refer to pictures before its own keyframe."""
    starts = [number for number, _ in index.keyframes]
    runs = sorted({bisect.bisect_right(starts, number) - 1 for number in wanted})
    needed = {run - back for run in runs for back in (-1, 0, 1)}
    first_packets, count = [packet for _, packet in index.keyframes], 0
    packets = enumerate(packet for packet in container.demux(stream) if packet.size)

    def decoded() -> Iterator[Any]:
        skipping = False
        for number, packet in packets:
            if index.stamps and bisect.bisect_right(first_packets, number) - 1 not in needed:
                skipping = True
                continue
            if skipping:
                stream.codec_context.flush_buffers()
                skipping = False
            yield from packet.decode()
        yield from stream.codec_context.decode(None)

    for frame in decoded():
        if index.stamps is None:
            yield count, frame
            count += 1
        elif (
            index.stamps[
                (number := bisect.bisect_left(index.stamps, frame.pts)) % len(index.stamps)
            ]
            == frame.pts
        ):
            yield number, frame


def _rgb(frame: Any) -> NDArray[Any]:
    is_hd = frame.height > LARGEST_SD[0] or frame.width > LARGEST_SD[1]
    if frame.colorspace == UNTAGGED and is_hd and not frame.format.is_rgb:
        frame.colorspace = BT709
    deep = frame.format.components[0].bits > 8
    upright: NDArray[Any] = np.rot90(
        frame.to_ndarray(format="rgb48le" if deep else "rgb24"), round(frame.rotation / 90)
    )
    return upright


@contextmanager
def video_writer(path: Path, rate: Fraction) -> Iterator[Callable[[NDArray[Any], float], None]]:
    """H.264. It takes (H, W[, C]) pixels of any type, and the second at which they are shown."""
    av = pyav()

    def add(pixels: NDArray[Any], second: float) -> None:
        pixels = as_bytes(pixels, 16 if pixels.dtype == np.uint16 else None)
        height, width = pixels.shape[:2]
        if not stream.codec_context.is_open:
            stream.height, stream.width = height, width
            stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
            stream.codec_context.colorspace, stream.codec_context.time_base = BT709, TICK
        rgb = np.broadcast_to(np.atleast_3d(pixels), (height, width, 3))
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
        converted = frame.reformat(
            format=stream.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        converted.pts, converted.time_base = round(second / TICK), TICK
        mux(stream.encode(converted))

    def mux(packets: Sequence[Any]) -> None:
        for packet in packets:
            packet.duration = round(
                1 / rate / packet.time_base
            )  # or the last frame would have none
            container.mux(packet)

    try:
        with av.open(str(path.resolve()), "w") as container:
            stream = container.add_stream("libx264", rate, options=QUALITY)
            yield add
            mux(stream.encode())
    except av.FFmpegError as error:
        raise Error(f"Cannot write {path.name} ({brief(error)}). Check the free space.") from error
