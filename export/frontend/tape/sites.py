"""Where in the user's code something happens."""

import sys
import traceback
from collections import Counter
from functools import cache
from pathlib import Path
from types import CodeType, FrameType

import einops
import numpy
import torch

import lfrt.export

Site = tuple[tuple[CodeType, int, int], ...]  # the user's frames, innermost first, with lines
Key = tuple[Site, str, int]  # a site, what happened there, and how often it had before

_EXPORTER = Path(lfrt.export.__path__[0])
_LIBRARIES = tuple(
    str(folder)
    for folder in (
        *(Path(m.__path__[0]) for m in (torch, einops, numpy)),
        _EXPORTER,
        _EXPORTER.resolve(),
    )
)


@cache
def is_users(filename: str) -> bool:
    return not filename.startswith((*_LIBRARIES, "<frozen"))


@cache
def _spans(code: CodeType) -> list[int]:
    """For each instruction, a number for its place in the source. Offsets would not do, since
    Python moves a call to another instruction once it has run a few times."""
    return list(map(hash, code.co_positions()))


class Sites:
    """Names each event so that runs at other sizes can be matched with it, loops and all."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[Site, str]] = Counter()
        self._outside: FrameType | None = sys._getframe(1)  # the frame that will run the module
        while self._outside and self._outside.f_code.co_name == "__init__":
            self._outside = self._outside.f_back

    def key(self, event: str) -> Key:
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._outside:
            if is_users(frame.f_code.co_filename):
                frames.append(
                    (frame.f_code, _spans(frame.f_code)[frame.f_lasti // 2], frame.f_lineno)
                )
            frame = frame.f_back
        site = tuple(frames)
        self.counts[site, event] += 1
        return site, event, self.counts[site, event]


def line_of(key: Key) -> str:
    code, _, line = key[0][0] if key[0] else (None, 0, 0)
    return f"{Path(code.co_filename).name}, line {line}" if code else "its input or result"


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's code in a traceback, as " at net.py, line 12"."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
