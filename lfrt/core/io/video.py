"""Video files, through PyAV."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import from_unit, to_unit
from lfrt.core.errors import Error, brief, require

SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mts", ".mxf", ".webm")
# A file that is really a playlist could otherwise make FFmpeg open other files, or the network.
CONTAINERS = {"format_whitelist": "avi,matroska,mov,mpegts,mxf", "protocol_whitelist": "file"}
BT709 = 1
QUALITY = {"crf": "16", "preset": "veryfast"}


class Index(NamedTuple):
    rate: Fraction
    times: list[int | None]  # of each frame, in the order shown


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
        times = [p.pts for p in container.demux(stream) if p.size and not p.is_discard]
        return Index(stream.guessed_rate, times if None in times else sorted(times))


def read_frames(path: Path, index: Index, wanted: range) -> Iterator[NDArray[Any]]:
    """Upright RGB, in 16 bits if the video has more than 8."""
    with _opened(path) as (container, stream):
        frames, first = container.decode(stream), index.times[wanted.start]
        if wanted.start and first is not None:
            container.seek(first, stream=stream)
            frames = itertools.dropwhile(lambda frame: frame.pts < first, frames)
        else:
            frames = itertools.islice(frames, wanted.start, None)
        for number in wanted:
            frame = next(frames, None)
            if frame is None or frame.is_corrupt:
                raise Error(f"{path} is damaged at frame {number}. Copy it again.")
            deep = frame.format.components[0].bits > 8
            pixels = frame.to_ndarray(format="rgb48le" if deep else "rgb24")
            yield np.rot90(pixels, round(frame.rotation / 90))


@contextmanager
def video_writer(path: Path, rate: Fraction) -> Iterator[Callable[[NDArray[Any]], None]]:
    """H.264. It takes (H, W[, C]) pixels of any type."""
    av = pyav()

    def add(pixels: NDArray[Any]) -> None:
        if pixels.dtype != np.uint8:
            pixels = from_unit(to_unit(pixels), np.dtype(np.uint8))
        height, width = pixels.shape[:2]
        if not stream.codec_context.is_open:
            stream.height, stream.width = height, width
            stream.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
            stream.codec_context.colorspace = BT709
        rgb = np.broadcast_to(np.atleast_3d(pixels), (height, width, 3))
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), "rgb24")
        converted = frame.reformat(
            format=stream.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        container.mux(stream.encode(converted))

    try:
        with av.open(str(path.resolve()), "w") as container:
            stream = container.add_stream("libx264", rate, options=QUALITY)
            yield add
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise Error(f"Cannot write {path.name} ({brief(error)}). Check the free space.") from error
