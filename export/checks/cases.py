"""The frames on which a bundle is compared with its source."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.core.colour import ycbcr
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.metrics import BORDER, mean_psnr
from lfrt.core.precisions import Precision
from lfrt.core.scenes.generator import MAX_DISPARITY, generate
from lfrt.export.frontend.sources import Source
from lfrt.export.planes import matches_of
from lfrt.model import DENSE, VIEWS, Description
from lfrt.runtime.bundle.folder import Reference
from lfrt.runtime.bundle.gates import Check, budget_db, fidelity_floor, judge

STORED_SIZE = (17, 23)
EVEN_STORED_SIZE = (18, 16)
LARGEST_DRAWN = 256
MIN_SCORE_DB = 25
SEED = 2**31  # far from the seeds of training


def luma_in(planes: NDArray[Any]) -> NDArray[Any]:
    return planes[..., 0] if planes.ndim == 5 else planes


@dataclass(frozen=True)
class Case:
    name: str
    description: Description
    reference: Reference
    truth: NDArray[Any] | None = None  # luma

    def __str__(self) -> str:
        height, width = self.reference.views.shape[2:4]
        return f"{self.name}, {width}x{height}"

    def score(self, results: Arrays | None = None) -> float | None:
        """PSNR against ground truth, of these results or else of the source's."""
        if self.truth is None:
            return None
        border = min(BORDER, min(self.truth.shape[2:]) // 8)
        dense = luma_in((results or self.reference.outputs)[DENSE])
        return mean_psnr(dense, self.truth, self.description.grid, border)

    def compare(self, results: Arrays, floor: float | None, note: str = "") -> Check:
        return judge(f"{self}{note}", results, self.reference, self.description, floor)

    def gate(self, results: Arrays, precision: Precision, max_loss: float | None) -> Check:
        """Where there is ground truth, luma goes by the decibels lost, and the rest as without."""
        floor = fidelity_floor(precision, max_loss)
        before = self.score()
        after = self.score(results)
        dense = results[DENSE]
        check = self.compare(results, floor)
        if before is None or after is None or not np.isfinite(dense).all():
            return check
        but_luma = self.reference.dense.copy()
        if dense.ndim == 5:
            but_luma[..., 1:] = dense[..., 1:]
        if not (rest := self.compare(results | {DENSE: but_luma}, floor)).passed:
            return rest
        loss = before - after
        budget = budget_db(precision, max_loss)
        return replace(
            check, case=str(self), loss_db=loss, gate=f"loss ≤ {budget:g} dB", passed=loss <= budget
        )


def as_planes(pixels: NDArray[Any], description: Description) -> NDArray[Any]:
    """RGB or grey pixels as the model's planes: luma, or YCbCr on a last axis."""
    planes = ycbcr(pixels)
    return planes if description.planes == 3 else np.ascontiguousarray(planes[..., 0])


def with_images(views: NDArray[Any], description: Description) -> Arrays:
    """A further input image is stood in for by a mirrored view, at the size that it must have."""
    picture = views[0, 0, ::-1]
    images = matches_of(views, description)
    for port in description.given_inputs:
        image = picture[..., 0] if port.colour == "map" and picture.ndim == 3 else picture
        images[port.name] = image.repeat(port.scale, 0).repeat(port.scale, 1)
    return {VIEWS: views, **images}


@lru_cache(maxsize=8)
def _cameras(shape: GridShape, steps: float, height: int, width: int) -> NDArray[Any]:
    within = min(height, width) / 8 / max(1, max(shape) - 1)  # so that the cameras overlap
    # A long frame repeats a short one. Drawing it whole would take longer than the network does.
    drawn = [min(max(side, 32), LARGEST_DRAWN) for side in (height, width)]
    limit = min(MAX_DISPARITY * steps, within)
    scene = generate((SEED, height, width), drawn[0], drawn[1], shape, limit)[:, :, :height, :width]
    more = [(0, height - scene.shape[2]), (0, width - scene.shape[3])]
    return np.pad(scene, [(0, 0), (0, 0), *more, (0, 0)], "symmetric")


def generated_views(description: Description, size: tuple[int, ...]) -> NDArray[Any]:
    """A generated scene, with grain so that no error can hide in a flat patch."""
    grid = description.grid
    steps = max(1, (max(grid.scene) - 1) / max(1, max(grid.cameras) - 1))
    views = as_planes(_cameras(grid.cameras, steps, *size), description)
    grain = np.random.default_rng(SEED).standard_normal(views.shape, np.float32)
    return np.asarray(views + np.float32(0.02) * grain)


def generated_case(source: Source, size: tuple[int, int], *, exact: bool = False) -> Case:
    sides = size if exact else source.size or source.trial(*size)
    return case_of(source, "generated", generated_views(source.description, sides))


def _with_luma(source: Source, name: str, luma: NDArray[Any]) -> Case:
    grey = np.stack([luma, *[np.full_like(luma, 128 / 255)] * 2], -1)
    return case_of(source, name, grey if source.description.planes == 3 else luma)


def stored_cases(source: Source) -> list[Case]:
    """Small enough to travel with the bundle. FP16 overflows at the extremes first."""
    scene = generated_case(source, STORED_SIZE)
    luma = luma_in(scene.reference.views)
    levels = {"black": 0, "saturated": 1} if luma[0, 0].size <= 128**2 else {}
    flat = [_with_luma(source, name, np.full_like(luma, v)) for name, v in levels.items()]
    # A back end may round a size otherwise than PyTorch does, on odd sides or on even ones.
    even = [(n + n % 2) for n in source.trial(*EVEN_STORED_SIZE)]
    return [
        scene,
        *flat,
        *([] if source.size else [generated_case(source, (even[0], even[1]), exact=True)]),
    ]


def ramp_case(source: Source) -> Case:
    """From black to white, where a clipped range would darken the picture."""
    height, width = source.size or source.trial(16, 128)
    ramp = np.linspace(16 / 255, 235 / 255, width, dtype=np.float32)
    return _with_luma(source, "ramp", np.tile(ramp, (*source.description.grid.cameras, height, 1)))


def case_of(
    source: Source, name: str, views: NDArray[Any], truth: NDArray[Any] | None = None
) -> Case:
    inputs = with_images(views, source.description)
    outputs = source.outputs(inputs)
    if not all(np.isfinite(output).all() for output in outputs.values()):
        raise Error(
            f"{source.name} itself makes NaN or infinity from a {name} frame. Mend the network."
        )
    return Case(name, source.description, Reference(inputs, outputs), truth)


def with_useful_truth(cases: list[Case]) -> list[Case]:
    """A network that is far from the truth on most scenes would hide any error against it."""
    scores = [score for case in cases if (score := case.score()) is not None]
    if scores and np.median(scores) < MIN_SCORE_DB:
        return [replace(case, truth=None) for case in cases]
    return cases
