"""Generated light fields: slanted, textured layers that occlude each other.

A plane's disparity is linear in the pixel position, so each view of it is one affine warp.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import from_unit
from lfrt.core.grid import GridShape, as_shape
from lfrt.core.scenes.textures import Image, highlights, noise, photograph, texture

MAX_DISPARITY = 3.0  # pixels between neighbouring views
PHOTO_SHARE = 0.6  # of the layers, when there are photographs


@dataclass(frozen=True)
class SceneLayer:
    colour: Image
    opacity: Image
    # Both act on (x, y, 1) in the central view: 3x3 to texture coordinates, 3 to disparity.
    placement: NDArray[Any]
    disparity: NDArray[Any]
    # Highlights lie on the surface but move as their light does, at another disparity.
    gloss: Image | None
    gloss_disparity: float


class CameraFaults:
    """What a capture adds to a perfect picture: vignetting, unequal gains and noise."""

    def __init__(self, rng: np.random.Generator, height: int, width: int) -> None:
        self.rng = rng
        self.flawed = rng.random() < 0.25
        self.noise = np.float32(rng.choice([0, 0, 0, 0.002, 0.004, 0.012 * self.flawed]))
        self.gain_spread = rng.choice([0, 0.003, 0.015])
        self.gain_tilt = rng.normal(0, 0.005, 2)
        self.falloff = rng.uniform(0, 0.1)
        self.centre_drift = rng.uniform(0, 0.03)
        self.rows = np.linspace(-1, 1, height)[:, None, None]
        self.columns = np.linspace(-1, 1, width)[:, None]

    def record(self, view: Image, down: float, right: float) -> Image:
        if self.flawed:
            gain = 1 + self.gain_tilt @ (down, right) + self.rng.normal(0, self.gain_spread)
            rows = self.rows + self.centre_drift * down
            columns = self.columns + self.centre_drift * right
            view *= gain * (1 - self.falloff * (rows**2 + columns**2))
        if self.noise:
            view += self.noise * self.rng.standard_normal((*view.shape[:2], 1), np.float32)
        return view


def generate(
    seed: int | tuple[int, ...],
    height: int = 128,
    width: int = 128,
    views: int | GridShape = 7,
    max_disparity: float = MAX_DISPARITY,
) -> NDArray[np.uint8]:
    """One RGB scene, (U, V, height, width, 3). The seed decides all of it."""
    rng = np.random.default_rng(seed)
    layers = random_layers(rng, height, width, max_disparity)
    # Data sets disagree on which way the grid runs; reversing both axes negates disparity.
    direction = rng.choice([-1, 1])
    shape = as_shape(views)
    down, right = ((np.arange(count) - (count - 1) / 2) * direction for count in shape)
    cameras = CameraFaults(rng, height, width)
    scene = np.empty((*shape, height, width, 3), np.uint8)
    for u, v in np.ndindex(shape):
        view = render(layers, down[u], right[v], height, width)
        scene[u, v] = from_unit(cameras.record(view, down[u], right[v]), scene.dtype)
    return scene


def generate_fine(seed: tuple[int, ...], side: int, views: int) -> NDArray[np.uint8]:
    """Drawn larger and then shrunk, for the pixel-sized detail that super-resolution must learn."""
    drawn = int(side * np.random.default_rng((*seed, 1)).uniform(1.15, 2))
    large = generate(seed, drawn, drawn, views, MAX_DISPARITY * drawn / side)
    return np.array(
        [[cv2.resize(v, (side, side), interpolation=cv2.INTER_AREA) for v in row] for row in large]
    )


def random_layers(
    rng: np.random.Generator, height: int, width: int, limit: float, photos: Sequence[Image] = ()
) -> list[SceneLayer]:
    """From the backdrop to the nearest object."""
    side = max(height, width)
    count = 1 + int(rng.integers(0, 7) * max(1, side / 128))
    # Most real scenes use a part of the range, around the plane of focus.
    extent = limit * rng.uniform(0.2, 1)
    far, near = np.sort(rng.uniform(-extent, extent, 2))
    depths = np.linspace(far, near, count) if count > 1 else rng.uniform(-extent, extent, 1)
    layers = []
    for index, depth in enumerate(depths):
        backdrop = index == 0
        size = int(side * 1.5) if backdrop else max(8, int(side * rng.uniform(0.3, 1.1)))
        centre = np.array([width, height]) * (0.5 if backdrop else rng.uniform(0, 1, 2))
        angle = rng.choice([rng.uniform(0, 360), 90 * rng.integers(4) + rng.normal(0, 3)])
        placement = np.vstack([cv2.getRotationMatrix2D(centre, angle, 1), [0, 0, 1]])
        placement[:2, 2] += size / 2 - centre
        opacity = np.ones((size, size), np.float32) if backdrop else _silhouette(rng, size)
        plane = _slanted(rng, depth, limit, height, width)
        gloss = highlights(rng, size) if rng.random() < 0.12 else None
        lag = rng.normal(0, 0.25)
        from_photo = photos and rng.random() < PHOTO_SHARE
        colour = photograph(rng, size, photos) if from_photo else texture(rng, size)
        layers.append(SceneLayer(colour, opacity, placement, plane, gloss, lag))
    return layers


def _slanted(
    rng: np.random.Generator, depth: float, limit: float, height: int, width: int
) -> NDArray[Any]:
    """A disparity plane through `depth` at the frame's centre that stays within the limit."""
    half = np.array([width, height]) / 2
    slope = rng.normal(0, rng.choice([0.002, 0.005, 0.012]), 2)
    slope *= min(1, (limit - abs(depth)) / (np.abs(slope) @ half))
    return np.append(slope, depth - slope @ half)


def _silhouette(rng: np.random.Generator, size: int) -> Image:
    """A polygon, an ellipse, a bundle of rods or a patch of foliage, with soft edges."""
    mask = np.zeros((size, size), np.uint8)
    middle = size // 2
    kind = rng.integers(5)
    if kind == 0:
        corners = rng.integers(2, size - 2, (rng.integers(3, 8), 2)).astype(np.int32)
        cv2.fillConvexPoly(mask, cv2.convexHull(corners), 255, cv2.LINE_AA)
    elif kind == 1:
        top, left = rng.integers(2, middle, 2)
        mask[top:-top, left:-left] = 255
    elif kind == 2:
        axes = (middle - 2, int(rng.integers(1, middle - 1)))
        cv2.ellipse(mask, (middle, middle), axes, 0, 0, 360, 255, -1, cv2.LINE_AA)
    elif kind == 3:
        for start, end in rng.integers(2, size - 2, (rng.integers(1, 8), 2, 2)).tolist():
            cv2.line(mask, start, end, 255, int(rng.integers(1, 7)), cv2.LINE_AA)
    else:
        radius = np.hypot(*(np.indices(mask.shape) - middle)) / middle
        mask[noise(rng, size, rng.uniform(0.4, 0.8)) > 4 * radius**3 - 0.3] = 255
    return cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), 0.5)


def _to_central(layer: SceneLayer, down: float, right: float) -> NDArray[Any]:
    return np.linalg.inv(np.eye(3) + np.outer([right, down, 0], layer.disparity))


def true_disparity(
    layers: list[SceneLayer], down: float, right: float, height: int, width: int
) -> Image:
    """Of the nearest surface at each pixel of that view."""
    rows, columns = np.ogrid[:height, :width]
    result = np.zeros((height, width), np.float32)
    for index, layer in enumerate(layers):
        inverse = _to_central(layer, down, right)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        matrix = (layer.placement @ inverse)[:2]
        covers = cv2.warpAffine(layer.opacity, matrix, (width, height), flags=flags) > 0.4
        across, along, offset = layer.disparity @ inverse
        np.copyto(result, across * columns + along * rows + offset, where=covers | (index == 0))
    return result


def render(layers: list[SceneLayer], down: float, right: float, height: int, width: int) -> Image:
    """The view that lies `down` and `right` of the central one, in view steps."""

    def warp(image: Image, matrix: NDArray[Any], flags: int, border: int) -> Image:
        flags |= cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(image, matrix, (width, height), flags=flags, borderMode=border)

    view: Image = np.zeros((height, width, 3), np.float32)
    for index, layer in enumerate(layers):
        matrix = (layer.placement @ _to_central(layer, down, right))[:2]
        colour = warp(layer.colour, matrix, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
        if layer.gloss is not None:
            lagging = matrix.copy()
            lagging[:, 2] += layer.gloss_disparity * matrix[:, :2] @ (right, down)
            colour += warp(layer.gloss, lagging, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)[..., None]
        if index == 0:
            view = colour
        else:
            opacity = warp(layer.opacity, matrix, cv2.INTER_LINEAR, cv2.BORDER_CONSTANT)
            view = cv2.blendLinear(colour, view, opacity, 1 - opacity)
    return view
