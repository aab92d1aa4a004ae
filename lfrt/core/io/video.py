"""Video files, through PyAV."""

import bisect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error, brief, require
from lfrt.core.io.sound import Sound, SoundTrack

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
MULTILAYER = 1 << 21  # among a stream's dispositions
BT709 = 1
UNTAGGED = 2
BT2020 = 9
HDR_TRANSFERS = (16, 18)  # PQ and HLG
LARGEST_SD = (576, 1279)  # height and width. Players take a larger untagged video for BT.709.
QUALITY = {"crf": "16", "preset": "veryfast"}
HDR_QUALITY = {"crf": "18", "preset": "veryfast", "x265-params": "log-level=none"}
TICK = Fraction(1, 90_000)


class VideoColour(NamedTuple):
    """What a video's RGB values mean, by the numbers of ITU-T H.273."""

    primaries: int = UNTAGGED
    transfer: int = UNTAGGED

    @property
    def is_hdr(self) -> bool:
        return self.transfer in HDR_TRANSFERS

    @property
    def pixel_type(self) -> str:
        """Eight bits would show bands over the range of HDR."""
        return "uint16" if self.is_hdr else "uint8"


SRGB = VideoColour(BT709, 13)


class Index(NamedTuple):
    rate: Fraction
    seconds: list[float]  # at which each frame is shown, by the file's clock and in that order
    stamps: list[int] | None  # the frames' own, if they can be told apart by them
    keyframes: list[tuple[int, int]]  # each one's frame number, and its packet's
    depth: int
    has_sound: bool
    is_stereo: bool  # MV-HEVC, with a second layer for the other eye
    colour: VideoColour


class _Packet(NamedTuple):
    pts: int | None
    dts: int | None
    is_keyframe: bool
    is_discarded: bool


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
            _Packet(p.pts, p.dts, p.is_keyframe, p.is_discard)
            for p in container.demux(stream)
            if p.size
        ]
        rate = stream.guessed_rate or stream.average_rate or Fraction(25)
        unit = stream.time_base
        kind = container.format.name
        codec = stream.codec_context
        depth = codec.format.components[0].bits if codec.format else 8
        colour = VideoColour(codec.color_primaries, codec.color_trc)
        has_sound = bool(container.streams.audio)
        is_stereo = codec.name == "hevc" and bool(int(stream.disposition) & MULTILAYER)
    shown = [packet for packet in packets if not packet.is_discarded]
    stamps = sorted({packet.pts for packet in shown if packet.pts is not None})
    # AVI and raw streams stamp their frames in the order of decoding, or not at all.
    if kind in ("avi", "h264", "hevc") or len(stamps) < len(shown):
        ticks: list[Any] = [packet.dts for packet in shown]
        is_steady = kind != "avi" or None in ticks
        seconds = [
            float(number / rate if is_steady else (tick - ticks[0]) * unit)
            for number, tick in enumerate(ticks)
        ]
        return Index(rate, seconds, None, [], depth, has_sound, is_stereo, colour)
    keyframes = [
        (bisect.bisect_left(stamps, packet.pts or 0), number)
        for number, packet in enumerate(packets)
        if packet.is_keyframe
    ]
    seconds = [float(stamp * unit) for stamp in stamps]
    return Index(rate, seconds, stamps, keyframes, depth, has_sound, is_stereo, colour)


class Reader:
    """A video's frames by number. It goes on from where it is, so reading in order is cheap.

    It never seeks, since a seek may land anywhere. It reads every packet, and decodes from the
    keyframe before last, because a frame may refer to pictures before its own keyframe.
    """

    def __init__(self, path: Path, index: Index, eye: int = 0) -> None:
        self._path = path
        self._eye = eye
        self._index = index
        self._frames: Generator[tuple[int, Any, Fraction], None, None] | None = None
        self._first_needed = [0]  # a packet's number, which the decoding reads as it goes
        self._last: tuple[int, NDArray[Any]] | None = None

    def frame(self, number: int) -> NDArray[Any]:
        """As upright RGB with square pixels; in 16 bits if the video has over 8."""
        if self._last and self._last[0] == number:
            return self._last[1]
        keyframes = self._index.keyframes
        run = bisect.bisect_right(keyframes, number, key=lambda keyframe: keyframe[0]) - 1
        self._first_needed[0] = keyframes[run - 1][1] if run > 0 else 0
        if self._frames is None or self._last is None or number < self._last[0]:
            self._frames = _numbered(self._path, self._index, self._eye, self._first_needed)
        self._last = None
        for reached, frame, aspect in self._frames:
            if reached == number and not frame.is_corrupt:
                self._last = number, _rgb(frame, aspect)
                return self._last[1]
            if reached >= number:
                break
        raise Error(f"{self._path} is damaged at frame {number}. Copy it again.")


def _numbered(
    path: Path, index: Index, eye: int, first_needed: list[int]
) -> Generator[tuple[int, Any, Fraction], None, None]:
    """Each frame with its number and the shape of its pixels."""
    with _opened(path) as (container, stream):
        if index.is_stereo:
            stream.codec_context.options = {"view_ids": str(eye)}
        aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        numbers = {stamp: number for number, stamp in enumerate(index.stamps or ())}
        for count, frame in enumerate(_decoded(container, stream, first_needed)):
            if index.stamps is None:
                yield count, frame, Fraction(aspect)
            elif frame.pts in numbers:
                yield numbers[frame.pts], frame, Fraction(aspect)


def _decoded(container: Any, stream: Any, first_needed: list[int]) -> Iterator[Any]:
    has_skipped = False
    for number, packet in enumerate(p for p in container.demux(stream) if p.size):
        if number < first_needed[0]:
            has_skipped = True
            continue
        if has_skipped:
            stream.codec_context.flush_buffers()
            has_skipped = False
        yield from packet.decode()
    yield from stream.codec_context.decode(None)


def _rgb(frame: Any, aspect: Fraction) -> NDArray[Any]:
    is_hd = frame.height > LARGEST_SD[0] or frame.width > LARGEST_SD[1]
    if frame.colorspace == UNTAGGED and is_hd and not frame.format.is_rgb:
        frame.colorspace = BT709
    is_deep = frame.format.components[0].bits > 8
    pixels: NDArray[Any] = frame.to_ndarray(format="rgb48le" if is_deep else "rgb24")
    if aspect != 1:
        size = 2 * max(1, round(frame.width * aspect / 2)), frame.height
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_LANCZOS4)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # A display shows (x, y) at (a·x + c·y, b·x + d·y).
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        a = c
        d = b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


@contextmanager
def video_writer(
    path: Path, rate: Fraction, sound: Sound | None = None, colour: VideoColour = VideoColour()
) -> Iterator[Callable[[NDArray[Any], float], None]]:
    """H.264, or 10-bit HEVC for HDR. It takes (H, W[, C]) pixels of the colour's `pixel_type`, and
    the second at which they are shown."""
    av = pyav()
    matrix = BT2020 if colour.primaries == BT2020 else BT709

    def add(pixels: NDArray[Any], second: float) -> None:
        height, width = pixels.shape[:2]
        codec = stream.codec_context
        if not codec.is_open:
            codec.height, codec.width = height, width
            sampling = "yuv444p" if height % 2 or width % 2 else "yuv420p"
            codec.pix_fmt = f"{sampling}10le" if colour.is_hdr else sampling
            codec.colorspace = matrix
            codec.color_primaries = colour.primaries
            codec.color_trc = colour.transfer
            codec.time_base = TICK
        rgb = np.ascontiguousarray(np.broadcast_to(np.atleast_3d(pixels), (height, width, 3)))
        frame = av.VideoFrame.from_ndarray(rgb, "rgb48le" if colour.is_hdr else "rgb24")
        converted = frame.reformat(
            format=codec.pix_fmt, dst_colorspace=matrix, dst_color_range="MPEG"
        )
        converted.pts = round(second / TICK)
        converted.time_base = TICK
        mux(stream.encode(converted))
        if track:
            track.write_until(second)

    def mux(packets: Sequence[Any]) -> None:
        for packet in packets:
            # Without this, the last frame would have no duration.
            packet.duration = round(1 / rate / packet.time_base)
            container.mux(packet)

    try:
        with av.open(str(path.resolve()), "w") as container, ExitStack() as sources:
            name, quality = ("libx265", HDR_QUALITY) if colour.is_hdr else ("libx264", QUALITY)
            stream = container.add_stream(name, rate, options=quality)
            if colour.is_hdr and path.suffix.lower() != ".mkv":
                stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other
            track = None
            if sound:
                source = av.open(str(sound.path.resolve()), container_options=CONTAINERS)
                track = SoundTrack(av, sources.enter_context(source), container, sound)
            yield add
            mux(stream.encode())
            if track:
                track.finish()
    except av.FFmpegError as error:
        raise Error(f"Cannot write {path.name} ({brief(error)}). Check the free space.") from error
