"""Pictures as a short loop: a GIF, a WebP or a video."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lfrt.core.display.views import Picture, with_even_sides
from lfrt.core.encoding import Encoding
from lfrt.core.io.video import SRGB, video_writer

VIDEOS = (".mp4", ".m4v", ".mov", ".mkv")
SUFFIXES = (".gif", *VIDEOS)  # and .webp, which may also be a single image
RATE = 20
VIDEO_LOOPS = 3  # a player does not repeat a video by itself
WEBP_QUALITY = 90
COLOURS = 256
PALETTE_FRAMES = 4
PALETTE_SAMPLES = 30_000
COLOUR_STEP = 4  # levels: colours that are closer count as one


def write_animation(path: Path, pictures: Sequence[Picture], encoding: Encoding) -> None:
    frames = [np.atleast_3d(encoding.as_srgb_bytes(picture)) for picture in pictures]
    if path.suffix.lower() in VIDEOS:
        with video_writer(path, Fraction(RATE), colour=SRGB) as add:
            for number, frame in enumerate(frames * VIDEO_LOOPS):
                add(with_even_sides(frame), number / RATE)
        return
    images = [Image.fromarray(each[..., 0] if each.shape[2] == 1 else each) for each in frames]
    if path.suffix.lower() == ".gif" and images[0].mode == "RGB":
        palette = _palette_for(frames[:: max(1, len(frames) // PALETTE_FRAMES)])
        images = [image.quantize(palette=palette) for image in images]
    first, *rest = images
    first.save(
        path, save_all=True, append_images=rest, duration=1000 // RATE, loop=0, quality=WEBP_QUALITY
    )


def _palette_for(frames: Sequence[NDArray[np.uint8]]) -> Image.Image:
    """One for all frames, so that nothing flickers. A colour counts by the square root of its area,
    since otherwise a wall would take every entry, and a small lamp none."""
    levels = (256 // COLOUR_STEP,) * 3
    cells = np.concatenate([frame.reshape(-1, 3) for frame in frames]) // COLOUR_STEP
    areas = np.bincount(np.ravel_multi_index(tuple(cells.T), levels))
    present = np.flatnonzero(areas)
    weights = np.sqrt(areas[present])
    # Evenly through the running total, so that no run is luckier than another.
    drawn = np.searchsorted(
        np.cumsum(weights), np.linspace(0, weights.sum(), PALETTE_SAMPLES, False)
    )
    colours = np.stack(np.unravel_index(present[drawn], levels), 1) * (255 / (levels[0] - 1))
    cv2.setRNGSeed(0)
    ending = cv2.TERM_CRITERIA_MAX_ITER, 6, 0
    labels = np.empty(0, np.int32)
    centres = cv2.kmeans(np.float32(colours), COLOURS, labels, ending, 1, cv2.KMEANS_PP_CENTERS)[2]  # type: ignore[call-overload]
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.rint(centres).astype(np.uint8).tobytes())
    return palette
