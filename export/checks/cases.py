"""The frames on which a bundle is compared with its source."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import luma
from lfrt.core.errors import Error
from lfrt.core.layouts import captured
from lfrt.core.metrics import BORDER, mean_psnr
from lfrt.core.scenes.generator import generate
from lfrt.export.frontend.sources import Source
from lfrt.runtime.bundle.folder import Reference
from lfrt.runtime.bundle.gates import Check, budget_db, fidelity_floor, judge
from lfrt.runtime.bundle.manifest import Geometry

STORED_SIZE = (17, 23)
LEAST_SCORE_DB = 25
SEED = 2**31  # far from the seeds of training


@dataclass(frozen=True)
class Case:
    name: str
    reference: Reference
    truth: NDArray[Any] | None = None

    def score(self, result: NDArray[Any] | None = None) -> float | None:
        """PSNR against ground truth, of a result or else of the source."""
        if self.truth is None:
            return None
        border = min(BORDER, min(self.truth.shape[2:]) // 8)
        views, dense = self.reference
        return mean_psnr(dense if result is None else result, self.truth, len(views), border)

    def compare(self, result: NDArray[Any], floor: float | None, note: str = "") -> Check:
        height, width = self.reference.views.shape[2:]
        return judge(f"{self.name}, {width}x{height}{note}", result, self.reference, floor)

    def gate(self, result: NDArray[Any], precision: str, max_loss: float | None) -> Check:
        """By the decibels lost where there is ground truth."""
        check = self.compare(result, fidelity_floor(precision, max_loss))
        before, after = self.score(), self.score(result)
        if before is None or after is None or not np.isfinite(result).all():
            return check
        loss, budget = before - after, budget_db(precision, max_loss)
        return replace(check, loss_db=loss, gate=f"loss ≤ {budget:g} dB", passed=loss <= budget)


def generated_views(geometry: Geometry, size: tuple[int, int]) -> NDArray[Any]:
    """Luma of a generated scene, with grain so that no error can hide in a flat patch."""
    side = max(*size, 32)
    scene = generate((SEED, *size), side, side, geometry.views_out)[:, :, : size[0], : size[1]]
    views = luma(captured(scene, geometry.views_in))
    return views + np.random.default_rng(SEED).normal(0, 0.02, views.shape).astype(np.float32)


def generated_case(source: Source, size: tuple[int, int]) -> Case:
    height, width = source.fixed_size or source.trial(*size)
    return case_of(source, "generated", generated_views(source.geometry, (height, width)))


def stored_cases(source: Source) -> list[Case]:
    """Small enough to travel with the bundle. FP16 overflows at the extremes first."""
    scene = generated_case(source, STORED_SIZE)
    levels = {"black": 0, "saturated": 1}
    return [
        scene,
        *(case_of(source, n, np.full_like(scene.reference.views, v)) for n, v in levels.items()),
    ]


def ramp_case(source: Source) -> Case:
    """From black to white, where a clipped range would darken the picture."""
    side, (height, width) = source.geometry.views_in, source.fixed_size or source.trial(16, 128)
    ramp = np.linspace(16 / 255, 235 / 255, width, dtype=np.float32)
    return case_of(source, "ramp", np.tile(ramp, (side, side, height, 1)))


def case_of(
    source: Source, name: str, views: NDArray[Any], truth: NDArray[Any] | None = None
) -> Case:
    dense = source(views)
    if not np.isfinite(dense).all():
        raise Error(
            f"{source.name} itself makes NaN or infinity from a {name} frame. Mend the network."
        )
    return Case(name, Reference(views, np.ascontiguousarray(dense)), truth)


def with_useful_truth(cases: list[Case]) -> list[Case]:
    """A network that is far from the truth on most scenes would hide any error against it."""
    scores = [score for case in cases if (score := case.score()) is not None]
    if scores and np.median(scores) < LEAST_SCORE_DB:
        return [replace(case, truth=None) for case in cases]
    return cases
