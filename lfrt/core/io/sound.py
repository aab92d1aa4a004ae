"""A stretch of one video's sound, copied into another video as that is written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

SAMPLE_RATE = 48_000
LEAD_IN = 1  # seconds that are decoded before the stretch, since a seek may land late


class Sound(NamedTuple):
    path: Path
    start: float  # in seconds, by the file's own clock
    length: float


class SoundTrack:
    """It takes PyAV's containers, and encodes AAC, which every player of MP4 takes."""

    def __init__(self, av: Any, source: Any, target: Any, sound: Sound) -> None:
        layout = "mono" if source.streams.audio[0].codec_context.channels == 1 else "stereo"
        self._target = target
        self._stream = target.add_stream("aac", SAMPLE_RATE, layout=layout)
        self._frames = _stretch(av, source, sound)
        self._reached = 0.0

    def write_until(self, second: float) -> None:
        """Players want the sound beside the pictures that go with it, and not after them all."""
        while self._reached <= second and (frame := next(self._frames, None)):
            self._reached = frame.time
            self._target.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self.write_until(float("inf"))
        self._target.mux(self._stream.encode())


def _stretch(av: Any, source: Any, sound: Sound) -> Iterator[Any]:
    """Frames whose times start at 0. Silence fills what the source lacks at the start."""
    stream = source.streams.audio[0]
    end = sound.start + sound.length
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_abuffer(template=stream),
        graph.add("atrim", start=f"{sound.start:f}", end=f"{end:f}"),
        graph.add("asetpts", f"PTS-({sound.start:f})/TB"),
        graph.add("aresample", f"{SAMPLE_RATE}:async=1:first_pts=0"),
        graph.add("abuffersink"),
    ).configure()

    def filtered(frame: Any) -> Iterator[Any]:
        try:
            graph.push(frame)
            while True:
                yield graph.pull()
        except (av.BlockingIOError, av.EOFError):
            return

    if sound.start > LEAD_IN:
        source.seek(round((sound.start - LEAD_IN) * av.time_base))
    for frame in source.decode(stream):
        yield from filtered(frame)
        if frame.time is not None and frame.time > end:
            break
    yield from filtered(None)
