"""A light field as a short loop through its views."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lfrt.core.display import converged, parallax_of
from lfrt.core.encoding import Encoding
from lfrt.core.io.video import video_writer

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv")
SUFFIXES = (".gif", *VIDEOS)
STEPS = 16
RATE = 15
VIDEO_LOOPS = 3  # a player does not repeat a video by itself


def tour(views: NDArray[Any], encoding: Encoding, focus: float | None = None) -> NDArray[np.uint8]:
    """A grid is circled. A single row of views is played as it is."""
    turn = np.linspace(0, 2 * np.pi, STEPS, endpoint=False)
    circle = np.rint(
        (np.array(views.shape[:2])[:, None] - 1) / 2 * (1 + np.stack([np.sin(turn), np.cos(turn)]))
    )
    places = circle.astype(int).T.tolist() if len(views) > 1 else list(np.ndindex(views.shape[:2]))
    focus = parallax_of(views, encoding).middle if focus is None else focus
    return np.stack(list(map(encoding.as_srgb_bytes, converged(views, places, focus))))


def write_animation(
    path: Path, views: NDArray[Any], encoding: Encoding, focus: float | None = None
) -> None:
    frames = tour(views, encoding, focus)
    if path.suffix.lower() == ".gif":
        first, *rest = map(Image.fromarray, frames[..., 0] if frames.shape[3:] == (1,) else frames)
        first.save(path, save_all=True, append_images=rest, duration=1000 // RATE, loop=0)
        return
    with video_writer(path, Fraction(RATE)) as add:
        for number, view in enumerate([*frames] * VIDEO_LOOPS):
            add(view, number / RATE)
