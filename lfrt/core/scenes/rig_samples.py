"""Training samples made on demand: a 2x2 rig's pictures, their true disparity, and a few views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from lfrt.core.colour import from_unit, to_unit, ycbcr
from lfrt.core.scenes.generator import (
    MAX_DISPARITY,
    CameraFaults,
    random_layers,
    render,
    true_disparity,
)
from lfrt.core.scenes.textures import Image
from lfrt.core.view_weights import LAST

CORNERS = ((0, 0), (0, LAST), (LAST, 0), (LAST, LAST))
CHEAP_SHARE = 0.12  # of the rigs: JPEG, and cameras up to half a pixel off
WIDE_SHARE = 0.12  # of the scenes: depth edges past the usual range


class RigSample(NamedTuple):
    cameras: Image  # (4, 3, H, W) in YCbCr
    disparity: Image  # (4, 1, H, W), in pixels between corners
    positions: Image  # (views, 2) on the grid
    views: Image  # (views, H, W) luma
    near: Image  # (4, 1, 1, 1): the sign of the disparity toward the cameras


def rig_sample(
    seed: tuple[int, ...], side: int, views: int, photos: Sequence[Image] = ()
) -> RigSample:
    rng = np.random.default_rng(seed)
    # Drawing larger and shrinking gives the pixel-sized detail of a sharp camera.
    drawn = int(side * rng.choice([1, 1.25, 1.5, 2]))
    limit = MAX_DISPARITY * drawn / side * (1.8 if rng.random() < WIDE_SHARE else 0.9)
    layers = random_layers(rng, drawn, drawn, limit, photos)
    near = rng.choice([-1, 1])  # data sets disagree on it
    layers = [replace(layer, disparity=near * layer.disparity) for layer in layers]
    sensors = CameraFaults(rng, side, side)
    cheap = rng.random() < CHEAP_SHARE
    quality = int(rng.integers(70, 98))
    misalignment = rng.uniform(0, 0.5)

    def picture(place: Sequence[float], is_camera: bool) -> Image:
        down, right = np.subtract(place, LAST / 2)
        view = render(layers, down, right, drawn, drawn)
        if cheap and is_camera:
            shift = np.hstack([np.eye(2), rng.uniform(-1, 1, (2, 1)) * misalignment * drawn / side])
            view = cv2.warpAffine(view, shift, (drawn, drawn), None, cv2.INTER_CUBIC, 1)
        view = cv2.resize(view, (side, side), interpolation=cv2.INTER_AREA)
        pixels = from_unit(sensors.record(view, down, right), np.dtype(np.uint8))
        if cheap and is_camera:
            encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
            pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
        return ycbcr(to_unit(pixels)).transpose(2, 0, 1)

    def disparity(place: Sequence[float]) -> Image:
        large = true_disparity(layers, place[0] - LAST / 2, place[1] - LAST / 2, drawn, drawn)
        small = cv2.resize(large, (side, side), interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(small[None] * np.float32(LAST * side / drawn))

    novel = [place for place in np.ndindex(LAST + 1, LAST + 1) if place not in CORNERS]
    positions = rng.choice(novel, views, replace=False).astype(np.float32)
    return RigSample(
        np.stack([picture(corner, True) for corner in CORNERS]),
        np.stack([disparity(corner) for corner in CORNERS]),
        positions,
        np.stack([picture(place, False)[0] for place in positions]),
        np.full((len(CORNERS), 1, 1, 1), near, np.float32),
    )
