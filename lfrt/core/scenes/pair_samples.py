"""Training samples for a stereo pair, whose parallax is far wider than a 2x2 rig's."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from lfrt.core.colour import from_unit, to_unit, ycbcr
from lfrt.core.scenes.generator import SceneLayer, random_layers, render, true_disparity
from lfrt.core.scenes.rig_samples import RigSample
from lfrt.core.scenes.textures import Image, noise
from lfrt.core.view_weights import LAST

WIDTH_OVER_HEIGHT = 3
WIDEST = 0.14  # of the width: the largest disparity between the cameras, in either direction
BEYOND = 0.3  # of the baseline: how far outside the cameras a view may stand
PLAIN_SHARE = 0.3  # of the surfaces, which keep only a trace of their texture
JPEG_SHARE = 0.2


def _as_indoors(rng: np.random.Generator, layer: SceneLayer, tint: Image) -> SceneLayer:
    """Plain walls, and things that are much the colour of what lies behind them."""
    colour = layer.colour
    mean = colour.mean((0, 1))
    contrast = rng.uniform(0.02, 0.25) if rng.random() < PLAIN_SHARE else 1
    colour = (colour - mean) * contrast + mean + (tint - mean) * rng.choice([0, 0, 0.5, 0.85])
    shading = 1 + rng.uniform(0, 0.15) * noise(rng, len(colour), 0.3)[..., None]
    return replace(layer, colour=np.clip(colour * shading, 0, 1).astype(np.float32))


def _deepened(
    rng: np.random.Generator, layers: list[SceneLayer], size: tuple[int, int]
) -> list[SceneLayer]:
    """The layers stand at new depths, often far apart, and keep their slopes."""
    centre = np.array([size[1] / 2, size[0] / 2, 1])
    depths = np.sort(rng.uniform(-1, 1, len(layers))) * rng.choice([0.2, 0.6, 1, 1])
    # Parallel cameras leave a wide strip at one edge of each frame that the other does not see.
    offset = rng.uniform(-0.8, 0.8) * rng.choice([0.1, 1])
    depths = ((depths - depths.mean()).clip(-1, 1) + offset) * WIDEST * size[1] / LAST
    return [
        replace(layer, disparity=np.add(layer.disparity, (0, 0, depth - layer.disparity @ centre)))
        for layer, depth in zip(layers, depths, strict=True)
    ]


def pair_sample(
    seed: tuple[int, ...], height: int, views: int, photos: Sequence[Image] = ()
) -> RigSample:
    rng = np.random.default_rng(seed)
    width = WIDTH_OVER_HEIGHT * height
    size = width, height
    enlargement = rng.choice([1, 1.25, 1.5])
    drawn = int(height * enlargement), int(width * enlargement)
    layers = _deepened(rng, random_layers(rng, *drawn, WIDEST * drawn[1] / LAST, photos), drawn)
    near = rng.choice([-1, 1])
    tint = layers[0].colour.mean((0, 1))
    layers = [
        _as_indoors(rng, replace(each, disparity=near * each.disparity), tint) for each in layers
    ]
    grain = np.float32(rng.choice([0.001, 0.003, 0.005, 0.008, 0.012]))
    quality = int(rng.integers(70, 98)) if rng.random() < JPEG_SHARE else 0
    gain_spread, drop = rng.choice([0.003, 0.01, 0.03]), rng.choice([0, 0.1, 0.3])

    def picture(place: float, is_camera: bool) -> Image:
        view = render(layers, 0, place - LAST / 2, *drawn)
        if is_camera and drop:
            shift = np.array([[1, 0, 0], [0, 1, rng.normal(0, drop)]])
            view = cv2.warpAffine(view, shift, drawn[::-1], None, cv2.INTER_CUBIC, 1)
        view = cv2.resize(view, size, interpolation=cv2.INTER_AREA)
        if is_camera:
            view *= 1 + rng.normal(0, gain_spread) + rng.normal(0, gain_spread / 3, 3)
            view = view + grain * rng.standard_normal(view.shape, np.float32)
        pixels = from_unit(view, np.dtype(np.uint8))
        if is_camera and quality:
            encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
            pixels = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
        return ycbcr(to_unit(pixels)).transpose(2, 0, 1)

    def disparity(place: float) -> Image:
        large = true_disparity(layers, 0, place - LAST / 2, *drawn)
        small = cv2.resize(large, size, interpolation=cv2.INTER_NEAREST_EXACT)
        return np.asarray(small[None] * np.float32(LAST * width / drawn[1]))

    places = LAST * rng.uniform(0.15, 0.85, views)
    if rng.random() < 0.5:
        places[0] = (
            LAST * (rng.uniform(-BEYOND, -0.1), rng.uniform(1.1, 1 + BEYOND))[rng.integers(2)]
        )
    return RigSample(
        np.stack([picture(place, True) for place in (0, LAST)]),
        np.stack([disparity(place) for place in (0, LAST)]),
        np.column_stack([0 * places, places]).astype(np.float32),
        np.stack([picture(place, False)[0] for place in places]),
        np.full((2, 1, 1, 1), near, np.float32),
    )
