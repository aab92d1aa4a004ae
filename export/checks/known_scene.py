"""A scene whose every view and disparity is known, and how a model's result compares with it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.core.colour import ycbcr
from lfrt.core.grid import GridShape
from lfrt.core.metrics import psnr
from lfrt.core.resizing import enlarge, shrink
from lfrt.core.scenes.generator import SceneLayer, render, true_disparity
from lfrt.core.scenes.textures import noise
from lfrt.export.checks.cases import as_planes, luma_in, with_images
from lfrt.model import Description

# In pixels for each view, from far to near. A network that adds views is trained for little
# parallax. For any other, more parallax tells a wrong layout better.
SMALL_DISPARITIES = (-0.8, 0.1, 0.9)
LARGE_DISPARITIES = (-1.5, 0.5, 2.0)
NOISE = 0.04  # for a network that keeps the views and their size, so that it has something to do
BORDER = 4


@lru_cache(maxsize=8)
def _layers(side: int, scale: int, disparities: tuple[float, ...]) -> list[SceneLayer]:
    """A backdrop, a disc and a bar, each with colour and detail of several sizes."""
    rng = np.random.default_rng(7)
    size = 2 * side
    down, across = (np.indices((size, size)) - side / 2) / side
    shapes = (
        np.ones((size, size)),
        np.hypot(across - 0.35, down - 0.4) < 0.27,
        (np.abs(across - 0.75) < 0.12) & (down > 0.15),
    )
    placement = np.array([[1, 0, side / 2], [0, 1, side / 2], [0, 0, 1]])
    layers = []
    for shape, disparity in zip(shapes, disparities, strict=True):
        patches = np.sign(noise(rng, size, 0.75))
        detail = 0.09 * noise(rng, size, 0.5) + 0.1 * patches
        tints = np.dstack([0.05 * noise(rng, size, 0.9) for _ in "rgb"])
        colour = (rng.uniform(0.3, 0.65, 3) + tints + detail[..., None]).clip(0.02, 0.98)
        plane = np.array([0, 0, disparity * scale])
        layers.append(
            SceneLayer(colour.astype("f4"), shape.astype("f4"), placement, plane, None, 0)
        )
    return layers


@lru_cache(maxsize=8)
def _views(
    shape: GridShape, size: GridShape, scale: int, disparities: tuple[float, ...]
) -> NDArray[Any]:
    layers = _layers(max(size) * scale, scale, disparities)
    down, across = (np.arange(count) - (count - 1) / 2 for count in shape)
    # The generator's points move the other way from those of the field's data sets.
    rows = [
        [render(layers, -u, -v, size[0] * scale, size[1] * scale) for v in across] for u in down
    ]
    return np.array(rows, np.float32).clip(0, 1)


@dataclass(frozen=True)
class KnownScene:
    description: Description
    size: GridShape  # of the views that go in

    @property
    def restores(self) -> bool:
        """Whether the model keeps the views and their size, as a denoiser does."""
        description = self.description
        return description.scale == 1 and not (description.grid.adds_views or description.makes_map)

    @property
    def _disparities(self) -> tuple[float, ...]:
        return LARGE_DISPARITIES if self.restores else SMALL_DISPARITIES

    def _rgb(self, scale: int) -> NDArray[Any]:
        return _views(self.description.grid.scene, self.size, scale, self._disparities)

    @cached_property
    def cameras(self) -> NDArray[Any]:
        """In RGB."""
        scale = self.description.scale
        views = self.description.grid.captured(self._rgb(scale))
        if self.restores:
            grain = np.random.default_rng(0).standard_normal(views.shape, np.float32)
            return np.asarray(views + np.float32(NOISE) * grain)
        return shrink(views, scale) if scale > 1 else views

    @cached_property
    def inputs(self) -> Arrays:
        inputs = with_images(as_planes(self.cameras, self.description), self.description)
        for port in self.description.given_inputs:
            views = self._rgb(port.scale)
            centre = as_planes(views[len(views) // 2, views.shape[1] // 2], self.description)
            inputs[port.name] = self.disparity(port.scale) if port.colour == "map" else centre
        return inputs

    def disparity(self, scale: int) -> NDArray[Any]:
        """Of the central view."""
        side = max(self.size) * scale
        square = true_disparity(_layers(side, scale, self._disparities), 0, 0, side, side)
        return square[: self.size[0] * scale, : self.size[1] * scale] / scale

    @property
    def truth(self) -> NDArray[Any]:
        """In RGB."""
        return self.description.grid.truth(self._rgb(self.description.scale))

    @property
    def plain(self) -> NDArray[Any]:
        """In RGB: what a blend of the cameras and a bicubic enlargement make."""
        views = self.description.grid.blend(self.cameras)
        scale = self.description.scale
        return enlarge(views, scale) if scale > 1 else views

    def score(self, result: NDArray[Any]) -> float:
        """PSNR on the result's own planes, over the views that no camera gave."""
        grid = self.description.grid
        truth = ycbcr(self.truth)
        truth = truth if result.ndim == 5 else luma_in(truth)
        is_copied = grid.adds_views and self.description.scale == 1
        chosen = ~grid.is_captured if is_copied else np.ones(grid.result, bool)
        inner = np.s_[:, BORDER:-BORDER, BORDER:-BORDER] if min(self.size) > 4 * BORDER else ...
        return psnr(np.nan_to_num(result[chosen][inner]).clip(0, 1), truth[chosen][inner])

    def plain_score(self, like: NDArray[Any]) -> float:
        planes = ycbcr(self.plain)
        return self.score(planes if like.ndim == 5 else luma_in(planes))

    def likeness(self, maps: NDArray[Any]) -> float:
        """How closely the central map follows the true disparity, up to its sign and units."""
        central_map = np.nan_to_num(maps[len(maps) // 2, maps.shape[1] // 2]).ravel()
        truth = self.disparity(self.description.scale).ravel()
        return float(abs(np.corrcoef(central_map, truth)[0, 1])) if np.ptp(central_map) else 0.0
