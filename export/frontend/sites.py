"""Where in the user's code something happens."""

import sys
import traceback
from functools import cache
from pathlib import Path
from types import FrameType

import einops
import numpy
import sympy
import torch

import lfrt.export

_EXPORTER = Path(lfrt.export.__path__[0])
_LIBRARIES = (
    *(module.__path__[0] for module in (torch, einops, numpy, sympy)),
    str(_EXPORTER),
    str(_EXPORTER.resolve()),
    "<",  # generated and frozen code
)
_PYTHONS_OWN = str(Path(traceback.__file__).parent)


@cache
def is_users(filename: str) -> bool:
    is_pythons = filename.startswith(_PYTHONS_OWN) and "-packages" not in filename
    return not (is_pythons or filename.startswith(_LIBRARIES))


def current_line(outermost: FrameType | None = None) -> str:
    """The innermost line of the user's code that is running, as "net.py, line 12"."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        if is_users(frame.f_code.co_filename):
            return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
        frame = frame.f_back
    return ""


def at(line: str) -> str:
    return f" at {line}" if line else ""


def failing_line(error: BaseException) -> str:
    """The innermost line of the user's code in a traceback, as " at net.py, line 12"."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
