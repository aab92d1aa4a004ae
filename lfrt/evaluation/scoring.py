"""A dense scene as a test for a model, by the field's protocols."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core import metrics
from lfrt.core.colour import to_unit
from lfrt.core.crops import luma_of
from lfrt.core.errors import Error
from lfrt.core.layouts import blend, captured
from lfrt.core.resizing import enlarge, shrink
from lfrt.runtime.bundle.manifest import Geometry


@dataclass(frozen=True)
class Trial:
    geometry: Geometry
    stored: NDArray[Any]
    border: int

    @classmethod
    def of(
        cls, scene: NDArray[Any], geometry: Geometry, name: object, *, strict: bool = True
    ) -> "Trial":
        """For a model that enlarges, the scene is cropped to whole cells and shrunk.

        Unless `strict`, a scene too small for the protocol's border is scored without one.
        """
        scale = geometry.scale
        if scale == 1 and geometry.views_in == geometry.views_out:
            raise Error("This model adds neither views nor pixels to score. Use `lfrt verify`.")
        roomy = strict or min(scene.shape[2:4]) >= 2 * metrics.BORDER + metrics.SSIM_WINDOW
        border = metrics.BORDER if scale == 1 and roomy else 0
        least = max(metrics.SSIM_WINDOW + scale, 2 * border + metrics.SSIM_WINDOW)
        if min(scene.shape[2:4]) < least:
            raise Error(
                f"{name} has {scene.shape[3]}x{scene.shape[2]} views, and scoring leaves out a "
                f"border of {border}. Use views of at least {least} pixels a side."
            )
        rows, columns = (side - side % scale for side in scene.shape[2:4])
        return cls(geometry, scene[:, :, :rows, :columns], border)

    @cached_property
    def truth(self) -> NDArray[Any]:
        return luma_of(self.stored)

    @cached_property
    def cameras(self) -> NDArray[Any]:
        """The model's input, as floats and in the scene's colours."""
        views, scale = to_unit(captured(self.stored, self.geometry.views_in)), self.geometry.scale
        return shrink(views, scale) if scale > 1 else views

    @cached_property
    def given(self) -> NDArray[Any]:
        """As little as decides the luma: only a network that enlarges in RGB needs colour."""
        in_colour = self.geometry.scale > 1 and self.geometry.planes == 3
        return self.cameras if in_colour else luma_of(self.cameras)

    def baseline(self) -> NDArray[Any]:
        return plain_result(luma_of(self.cameras), self.geometry)

    def pairs(self, result: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """(result, truth) for each view that counts. Every enlarged view is new."""
        geometry = self.geometry
        given = geometry.views_in if geometry.scale == 1 else geometry.views_out
        return metrics.scored_views(luma_of(result), self.truth, given, self.border)

    def psnr(self, result: NDArray[Any]) -> float:
        return float(np.mean([metrics.psnr(*pair) for pair in self.pairs(result)]))

    def ssim(self, result: NDArray[Any]) -> list[float]:
        """For data ranges of 1 and 2."""
        return list(np.mean([metrics.ssim(*pair, (1, 2)) for pair in self.pairs(result)], 0))

    def psnr_of_each(self, result: NDArray[Any]) -> NDArray[Any]:
        """(OUT, OUT)"""
        side = self.geometry.views_out
        pairs = metrics.scored_views(luma_of(result), self.truth, side, self.border)
        return np.reshape([metrics.psnr(*pair) for pair in pairs], (side, side))


def plain_result(cameras: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """What a blend of the views and a bicubic enlargement make, with no network."""
    views = blend(cameras, geometry.views_out)
    return enlarge(views, geometry.scale) if geometry.scale > 1 else views
