"""The frames on which a bundle is compared with its source."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from export.sources import Source
from lfcore.colour import luma
from lfcore.crops import cameras_of, luma_of, truth_of
from lfcore.errors import Error
from lfcore.files import open_views
from lfcore.layouts import captured
from lfcore.metrics import BORDER, mean_psnr
from lfnets.scenes import generate
from runtime.bundle import Reference
from runtime.gates import Check, judge
from runtime.manifest import Geometry

STORED_SIZE = (17, 23)
REAL_SIDE = 192  # the middle of a user's scene
SEED = 2**31  # far from the seeds of training


@dataclass(frozen=True)
class Case:
    name: str
    reference: Reference
    truth: NDArray[Any] | None = None

    def check(
        self, result: NDArray[Any], precision: str, max_loss: float | None, note: str = ""
    ) -> Check:
        views, loss = self.reference.views, None
        if self.truth is not None:
            border = min(BORDER, min(self.truth.shape[2:]) // 4)
            before, after = (
                mean_psnr(r, self.truth, len(views), border) for r in (self.reference.dense, result)
            )
            loss = before - after if np.isfinite(result).all() else np.nan
        name = f"{self.name}, {views.shape[3]}x{views.shape[2]}{note}"
        return judge(name, result, self.reference, precision, max_loss, loss)


def generated_views(geometry: Geometry, size: tuple[int, int]) -> NDArray[Any]:
    """Luma of a generated scene, with grain so that no error can hide in a flat patch."""
    side = max(*size, 32)
    scene = generate((SEED, *size), side, side, geometry.views_out)[:, :, : size[0], : size[1]]
    views = luma(captured(scene, geometry.views_in))
    return views + np.random.default_rng(SEED).normal(0, 0.02, views.shape).astype(np.float32)


def generated_case(source: Source, size: tuple[int, int]) -> Case:
    return _case(source, "generated", generated_views(source.geometry, source.fixed_size or size))


def stored_cases(source: Source) -> list[Case]:
    """Small enough to travel with the bundle. FP16 overflows at the extremes first."""
    scene = generated_case(source, STORED_SIZE)
    levels = {"black": 0, "saturated": 1}
    return [
        scene,
        *(_case(source, n, np.full_like(scene.reference.views, v)) for n, v in levels.items()),
    ]


def real_cases(source: Source, paths: Sequence[Path]) -> list[Case]:
    geometry, cases = source.geometry, []
    for path in paths:
        stored = open_views(path)
        scored = min(stored.grid) >= geometry.views_out > geometry.views_in and geometry.scale == 1
        views = (
            truth_of(stored, geometry.views_out)
            if scored
            else cameras_of(stored, geometry.views_in, geometry.views_out)
        )
        sides = source.fixed_size or (REAL_SIDE, REAL_SIDE)
        top, left = (
            max(0, (n - side) // 2) for n, side in zip(views.shape[2:4], sides, strict=True)
        )
        middle = luma_of(views[:, :, top : top + sides[0], left : left + sides[1]])
        cases.append(
            _case(
                source, path.name, captured(middle, geometry.views_in), middle if scored else None
            )
        )
    return cases


def _case(
    source: Source, name: str, views: NDArray[Any], truth: NDArray[Any] | None = None
) -> Case:
    dense = source(views)
    if not np.isfinite(dense).all():
        raise Error(
            f"{source.name} itself makes NaN or infinity from a {name} frame. Mend the network."
        )
    return Case(name, Reference(views, np.ascontiguousarray(dense)), truth)
