"""A dense scene as a test for a model, by the field's protocols."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfcore import metrics
from lfcore.colour import to_unit
from lfcore.crops import luma_of
from lfcore.errors import Error
from lfcore.layouts import blend, captured
from lfcore.resizing import enlarge, shrink
from runtime.manifest import Geometry


@dataclass(frozen=True)
class Trial:
    geometry: Geometry
    truth: NDArray[Any]  # luma
    given: NDArray[Any]  # floats: luma, or colour for a model whose luma depends on it

    @classmethod
    def of(cls, scene: NDArray[Any], geometry: Geometry, name: object) -> "Trial":
        """For a model that enlarges, the scene is cropped to whole cells and shrunk."""
        scale = geometry.scale
        if scale == 1 and geometry.views_in == geometry.views_out:
            raise Error("This model adds neither views nor pixels to score. Use `lfrt verify`.")
        least = max(metrics.SSIM_WINDOW + scale, 2 * _border(geometry) + metrics.SSIM_WINDOW)
        if min(scene.shape[2:4]) < least:
            raise Error(
                f"{name} has {scene.shape[3]}x{scene.shape[2]} views, and scoring leaves out a "
                f"border of {_border(geometry)}. Use views of at least {least} pixels a side."
            )
        scene = scene[:, :, : scene.shape[2] // scale * scale, : scene.shape[3] // scale * scale]
        truth = luma_of(scene)
        if scale == 1:
            return cls(geometry, truth, captured(truth, geometry.views_in))
        large = to_unit(scene) if geometry.planes == 3 else truth
        return cls(geometry, truth, shrink(captured(large, geometry.views_in), scale))

    def baseline(self) -> NDArray[Any]:
        """What a blend of the views and a bicubic enlargement make of the input."""
        views = blend(luma_of(self.given), self.geometry.views_out)
        return enlarge(views, self.geometry.scale) if self.geometry.scale > 1 else views

    def pairs(self, result: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """(result, truth) for each view that counts. Every enlarged view is new."""
        geometry = self.geometry
        given = geometry.views_in if geometry.scale == 1 else geometry.views_out
        return metrics.scored_views(luma_of(result), self.truth, given, _border(geometry))

    def psnr(self, result: NDArray[Any]) -> float:
        return float(np.mean([metrics.psnr(*pair) for pair in self.pairs(result)]))

    def psnr_of_each(self, result: NDArray[Any]) -> NDArray[Any]:
        """(OUT, OUT)"""
        side = self.geometry.views_out
        pairs = metrics.scored_views(luma_of(result), self.truth, side, _border(self.geometry))
        return np.reshape([metrics.psnr(*pair) for pair in pairs], (side, side))


def _border(geometry: Geometry) -> int:
    return metrics.BORDER if geometry.scale == 1 else 0
