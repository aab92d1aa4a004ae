"""The light fields that gate a reduced precision, and those that calibrate INT8.

One scene is in memory at a time, and only a fixed number of crops is kept.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lfrt.core.colour import to_unit
from lfrt.core.crops import cameras_of, truth_of
from lfrt.core.grid import holds_shape
from lfrt.core.io.files import open_views, scenes_in
from lfrt.core.ordering import in_order
from lfrt.core.resizing import shrink
from lfrt.core.scenes.generator import generate
from lfrt.export.checks.cases import SEED, Case, as_planes, case_of, luma_in
from lfrt.export.frontend.sources import Source

GATE_SCENES = 8
GATE_FLOPS = 1.5e11  # for one scene, which sets how much of it is used
MIN_GATE_SIDE = 64
GENERATED_SIDE = 96
MAX_SHRUNK_SIDE = 32  # of a generated scene, for a network that enlarges
CALIBRATION_SCENES = 32
CROP_SIDE = 48
HELD_BACK_EVERY = 3
USUAL_NOISE, HEAVY_NOISE = (4, 10), (10, 25, 50)  # standard deviations, in 8-bit levels
CALM_DISPARITY = 0.8
CALM_CONTRAST = 0.4


@dataclass(frozen=True)
class Scenes:
    source: Source
    paths: Sequence[Path]
    seed: int = 0

    @classmethod
    def found_in(cls, source: Source, paths: Sequence[Path], seed: int) -> "Scenes":
        return cls(source, [scene for path in paths for scene in scenes_in(path)], seed)

    def split(self) -> tuple["Scenes", "Scenes"]:
        """(to calibrate, to gate). A lone scene gates, and generated ones then calibrate."""
        held = self.paths[::HELD_BACK_EVERY]
        return replace(self, paths=[p for p in self.paths if p not in held]), replace(
            self, paths=held
        )

    def gate_cases(self, flops: float) -> list[Case]:
        """A central crop of each scene, sized to cost `GATE_FLOPS` at `flops` for each pixel."""
        side = max(*self.source.trial(MIN_GATE_SIDE), int((GATE_FLOPS / max(flops, 1)) ** 0.5))
        if not self.paths:
            side = min(side, *self.source.trial(GENERATED_SIDE))
            return [self._generated((SEED, 0, n), side) for n in range(GATE_SCENES)]
        return [
            self._cut(path.name, self._read(path), side, (0.5, 0.5))
            for path in self._some(GATE_SCENES)
        ]

    def calm(self, count: int, use: int) -> list[Case]:
        """Smooth scenes with little parallax, from dim to bright. A model scores best on such
        scenes, and so loses most there to the same noise."""
        [side] = self.source.trial(CROP_SIDE)
        full = max(side, *(self.source.size or (0,))) * self.source.description.scale
        cases = []
        for number, level in enumerate(np.linspace(0.12, 0.8, count)):
            seed = (SEED, use, self.seed, number)
            full = max(full, 32)
            scene = to_unit(
                generate(seed, full, full, self.source.description.grid.scene, CALM_DISPARITY)
            )
            faint = np.float32(level) + (scene - scene.mean()) * np.float32(CALM_CONTRAST)
            cases.append(self._cut(f"calm scene {number}", faint, side, (0.5, 0.5)))
        return cases

    def noisy(self) -> list[Case]:
        """A network that keeps the views and their size may well be a denoiser, and so gets far
        more noise than a camera's usual grain."""
        description = self.source.description
        restores = description.scale == 1 and not (
            description.grid.adds_views or description.makes_map
        )
        [side] = self.source.trial(CROP_SIDE)
        levels = HEAVY_NOISE if restores else USUAL_NOISE
        return [self._generated((SEED, 4, level), side, level) for level in levels]

    def crops(self, count: int) -> list[Case]:
        """Taken in turn from each scene, so that any first few of them are varied."""
        [side] = self.source.trial(CROP_SIDE)
        if not self.paths:
            return [self._generated((SEED, 1 + self.seed, n), side) for n in range(count)]
        paths = self._some(CALIBRATION_SCENES)
        rng = np.random.default_rng(self.seed)

        def cut(path: Path) -> Iterator[Case]:
            views = self._read(path)
            for place in rng.random((-(-count // len(paths)), 2)):
                yield self._cut(path.name, views, side, place)

        return [
            case for turn in zip(*[list(cut(path)) for path in paths], strict=True) for case in turn
        ][:count]

    def _some(self, count: int) -> list[Path]:
        order = np.random.default_rng(self.seed).permutation(len(self.paths))
        return [self.paths[index] for index in sorted(order[:count])]

    def _read(self, path: Path) -> NDArray[Any]:
        description = self.source.description
        stored = open_views(path)
        grid = description.grid
        is_dense = holds_shape(stored.grid, grid.scene)
        views = truth_of(stored, grid.scene) if is_dense else cameras_of(stored, grid)
        return in_order(views, stored)

    def _generated(self, seed: tuple[int, ...], side: int, noise: int = 0) -> Case:
        scale = self.source.description.scale
        minimum_side = scale * min(side, MAX_SHRUNK_SIDE) if scale > 1 else GENERATED_SIDE
        full = max([minimum_side, *(scale * length for length in self.source.size or ())])
        scene = generate(seed, full, full, self.source.description.grid.scene)
        name = f"scene with noise of {noise}" if noise else f"generated scene {seed[-1]}"
        return self._cut(name, scene, side, (0.5, 0.5), noise)

    def _cut(
        self, name: str, views: NDArray[Any], side: int, place: ArrayLike, noise: int = 0
    ) -> Case:
        """A network that enlarges gets the scene shrunk, which leaves the scene as its truth."""
        description = self.source.description
        scale = self.source.description.scale
        size = np.array(views.shape[2:4])
        sides = scale * np.minimum(self.source.size or (side, side), size // scale)
        top, left = ((size - sides) * np.asarray(place)).astype(int)
        part = views[:, :, top : top + sides[0], left : left + sides[1]]
        grid = description.grid
        part = to_unit(part)
        is_dense = part.shape[:2] == grid.scene
        cameras = grid.captured(part) if is_dense else part
        cameras = shrink(cameras, scale) if scale > 1 else cameras
        if noise:
            grain = np.random.default_rng(noise).standard_normal(cameras.shape, np.float32)
            cameras = (cameras + np.float32(noise / 255) * grain).clip(0, 1)

        def planes(views: NDArray[Any]) -> NDArray[Any]:
            return as_planes(views, description) if views.ndim == 5 else views

        has_truth = (
            is_dense and (grid.adds_views or scale > 1 or noise) and not description.makes_map
        )
        truth = luma_in(planes(grid.truth(part))) if has_truth else None
        return case_of(self.source, name, planes(cameras), truth)
