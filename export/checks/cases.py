"""The frames on which a bundle is compared with its source."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import ycbcr
from lfrt.core.errors import Error
from lfrt.core.metrics import BORDER, mean_psnr
from lfrt.core.scenes.generator import MAX_DISPARITY, generate
from lfrt.export.frontend.sources import Source
from lfrt.model import DENSE, VIEWS, Description
from lfrt.runtime.bundle.folder import Arrays, Reference
from lfrt.runtime.bundle.gates import Check, budget_db, fidelity_floor, judge

STORED_SIZE = (17, 23)
LEAST_SCORE_DB = 25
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
        return mean_psnr(dense, self.truth, len(self.reference.views), border)

    def compare(self, results: Arrays, floor: float | None, note: str = "") -> Check:
        return judge(f"{self}{note}", results, self.reference, self.description, floor)

    def gate(self, results: Arrays, precision: str, max_loss: float | None) -> Check:
        """Where there is ground truth, luma goes by the decibels lost, and the rest as without."""
        floor = fidelity_floor(precision, max_loss)
        before, after, dense = self.score(), self.score(results), results[DENSE]
        check = self.compare(results, floor)
        if before is None or after is None or not np.isfinite(dense).all():
            return check
        but_luma = self.reference.dense.copy()
        if dense.ndim == 5:
            but_luma[..., 1:] = dense[..., 1:]
        if not (rest := self.compare(results | {DENSE: but_luma}, floor)).passed:
            return rest
        loss, budget = before - after, budget_db(precision, max_loss)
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
    images = {p.name: picture.repeat(p.scale, 0).repeat(p.scale, 1) for p in description.inputs[1:]}
    return {VIEWS: views, **images}


@lru_cache(maxsize=8)
def _cameras(side: int, steps: float, height: int, width: int) -> NDArray[Any]:
    within = min(height, width) / 8 / max(1, side - 1)  # so that the cameras overlap
    scene = generate(
        (SEED, height, width),
        max(height, 32),
        max(width, 32),
        side,
        min(MAX_DISPARITY * steps, within),
    )
    return scene[:, :, :height, :width]


def generated_views(description: Description, size: tuple[int, ...]) -> NDArray[Any]:
    """A generated scene, with grain so that no error can hide in a flat patch."""
    side = description.views_in
    views = as_planes(
        _cameras(side, max(1, (description.views_out - 1) / max(1, side - 1)), *size), description
    )
    return np.asarray(
        views + np.random.default_rng(SEED).normal(0, 0.02, views.shape).astype(np.float32)
    )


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
    return [scene, *(_with_luma(source, name, np.full_like(luma, v)) for name, v in levels.items())]


def ramp_case(source: Source) -> Case:
    """From black to white, where a clipped range would darken the picture."""
    side, (height, width) = source.description.views_in, source.size or source.trial(16, 128)
    ramp = np.linspace(16 / 255, 235 / 255, width, dtype=np.float32)
    return _with_luma(source, "ramp", np.tile(ramp, (side, side, height, 1)))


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
    if scores and np.median(scores) < LEAST_SCORE_DB:
        return [replace(case, truth=None) for case in cases]
    return cases
