"""Procedural RGB textures for generated scenes: float32 (size, size, 3) in [0, 1]."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Image = NDArray[Any]


def noise(rng: np.random.Generator, size: int, roughness: float) -> Image:
    """Fractal noise of unit deviation. A roughness of 1 gives every octave equal weight."""
    field = np.zeros((2, 2), np.float32)
    for octave in range(max(1, int(np.log2(size)) - 1), -1, -1):
        side = -(-size // 2**octave)
        field = np.asarray(cv2.resize(field, (side, side), interpolation=cv2.INTER_CUBIC))
        field = field / np.float32(roughness) + rng.standard_normal((side, side), np.float32)
    return np.asarray((field - field.mean()) / field.std())


def _grain(rng: np.random.Generator, size: int) -> Image:
    """Stone, cloth or wood: noise, often stretched along one axis."""
    field = noise(rng, size, rng.uniform(0.5, 1.2))
    kept = max(2, int(size / rng.choice([1, 1, 3, 10])))
    return np.asarray(np.tanh(cv2.resize(field[:kept], (size, size)) * rng.uniform(0.4, 2)))


def _leaves(rng: np.random.Generator, size: int) -> Image:
    """Overlapping discs and boxes whose sizes follow a power law, as in natural images."""
    canvas = np.full((size, size), 128, np.uint8)
    smallest = rng.uniform(1.5, 10)
    count = int(min(size * size / smallest**2 / 10, size * 4)) + 2
    radii = np.minimum(smallest / np.sqrt(rng.uniform(0.002, 1, count)), size / 3).astype(int)
    centres = rng.integers(0, size, (count, 2))
    shades = rng.integers(0, 256, count)
    boxes = rng.random(count) < rng.random()
    for (x, y), r, shade, box in zip(
        centres.tolist(), radii.tolist(), shades.tolist(), boxes, strict=True
    ):
        if box:
            cv2.rectangle(canvas, (x - r, y - r // 2), (x + r, y + r // 2), shade, -1)
        else:
            cv2.circle(canvas, (x, y), r, shade, -1, cv2.LINE_AA)
    return canvas.astype(np.float32) / 127.5 - 1


def _weave(rng: np.random.Generator, size: int) -> Image:
    """Stripes, tiles or bricks: the repeated texture that misleads matching."""
    axis = np.arange(size, dtype=np.float32)
    bend = noise(rng, size, 0.3) * rng.choice([0, 0, 3])
    across, down = (
        np.sin((line + bend) * 2 * np.pi / np.exp(rng.uniform(1.8, 4.2)))
        for line in (axis[None], axis[:, None])
    )
    pattern = [across, across * down, np.maximum(across, down) - 0.8][rng.integers(3)]
    return np.asarray(np.tanh(pattern * rng.uniform(1, 6)), np.float32)


def _strokes(rng: np.random.Generator, size: int) -> Image:
    """Thin marks on a plain ground, like print or cracks."""
    canvas = np.zeros((size, size), np.uint8)
    for _ in range(int(size * size / rng.uniform(300, 4000)) + 1):
        path = rng.integers(0, size, 2) + rng.normal(0, rng.uniform(3, 20), (4, 2)).cumsum(0)
        cv2.polylines(canvas, [path.astype(np.int32)], False, 255, int(rng.integers(1, 4)))
    return canvas.astype(np.float32) / 127.5 - 1


def texture(rng: np.random.Generator, size: int) -> Image:
    """One or two patterns, from faint to bold, over a softly shaded colour."""
    patterns = (_grain, _grain, _leaves, _leaves, _weave, _strokes)
    image = np.clip(rng.uniform(0.08, 0.85) + rng.normal(0, 0.12, 3), 0, 1).astype(np.float32)
    for _ in range(rng.integers(1, 3)):
        contrast = np.exp(rng.uniform(np.log(0.015), np.log(0.35)))
        tint = (contrast * rng.normal(1, 0.3, 3)).astype(np.float32)
        image = image + patterns[rng.integers(len(patterns))](rng, size)[..., None] * tint
    image *= 1 + rng.uniform(0, 0.25) * noise(rng, size, 0.35)[..., None]
    return np.asarray(cv2.GaussianBlur(image, (0, 0), rng.uniform(0.35, 0.9)).clip(0, 1))


def photograph(rng: np.random.Generator, size: int, photos: Sequence[Image]) -> Image:
    """A random part of one of these 8-bit pictures, shrunk and exposed at random."""
    photo = photos[int(rng.integers(len(photos)))]
    side = min(int(size * rng.uniform(1, 2.2)), *photo.shape[:2])
    top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
    part = cv2.resize(
        photo[top : top + side, left : left + side], (size, size), interpolation=cv2.INTER_AREA
    )
    contrast = rng.uniform(0.3, 1.1)
    lift = rng.random()
    return np.asarray(part * (contrast / 255) + lift * (1 - contrast), np.float32).clip(0, 1)


def highlights(rng: np.random.Generator, size: int) -> Image:
    """A few soft bright spots on black, (size, size)."""
    peaks = np.maximum(noise(rng, size, rng.uniform(0.3, 0.6)) - rng.uniform(0.5, 2), 0)
    spots = np.tanh(peaks * peaks) * rng.uniform(0.05, 0.5)
    return np.asarray(cv2.GaussianBlur(spots, (0, 0), 1.0))
