"""A light field as a short loop through its views."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lfrt.core.colour import from_unit, to_unit
from lfrt.core.io.video import video_writer

SUFFIXES = (".gif", ".mp4")
STEPS, RATE = 16, 15
VIDEO_LOOPS = 3  # a player does not repeat a video by itself


def tour(views: NDArray[Any]) -> NDArray[np.uint8]:
    """A grid is circled. A single row of views is played as it is."""
    turn = np.linspace(0, 2 * np.pi, STEPS, endpoint=False)
    circle = np.rint((len(views) - 1) / 2 * (1 + np.stack([np.sin(turn), np.cos(turn)])))
    seen = views[*circle.astype(int)] if len(views) > 1 else views[0]
    return from_unit(to_unit(seen), np.dtype(np.uint8))


def write_animation(path: Path, views: NDArray[Any]) -> None:
    frames = tour(views)
    if path.suffix.lower() == ".gif":
        first, *rest = map(Image.fromarray, frames[..., 0] if frames.shape[3:] == (1,) else frames)
        first.save(path, save_all=True, append_images=rest, duration=1000 // RATE, loop=0)
        return
    with video_writer(path, Fraction(RATE)) as add:
        for view in [*frames] * VIDEO_LOOPS:
            add(view)
