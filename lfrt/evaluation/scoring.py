"""A dense scene as a test for a model, by the field's protocols."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core import metrics
from lfrt.core.colour import RGB_TO_YCBCR, to_unit
from lfrt.core.crops import luma_of
from lfrt.core.errors import Error
from lfrt.core.layouts import blend, captured
from lfrt.core.resizing import enlarge, shrink
from lfrt.model import Description


@dataclass(frozen=True)
class Trial:
    description: Description
    stored: NDArray[Any]
    border: int

    @classmethod
    def of(
        cls, scene: NDArray[Any], description: Description, name: object, *, strict: bool = True
    ) -> "Trial":
        """For a model that enlarges, the scene is cropped to whole cells and shrunk.

        Unless `strict`, a scene too small for the protocol's border is scored without one.
        """
        scale = description.scale
        if (
            description.makes_map
            or description.views_out < description.views_in
            or (scale, description.views_in) == (1, description.views_out)
        ):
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
        return cls(description, scene[:, :, :rows, :columns], border)

    @cached_property
    def truth(self) -> NDArray[Any]:
        return luma_of(self.stored)

    @cached_property
    def cameras(self) -> NDArray[Any]:
        """The model's input, as floats and in the scene's colours."""
        views, scale = (
            to_unit(captured(self.stored, self.description.views_in)),
            self.description.scale,
        )
        return shrink(views, scale) if scale > 1 else views

    @cached_property
    def given(self) -> NDArray[Any]:
        """As little as decides the luma.

        Grey, unlike luma, is brightened for a model that wants it.
        """
        if self.description.planes == 3 or self.cameras.ndim == 4:
            return self.cameras
        return (
            (self.cameras @ np.float32(RGB_TO_YCBCR[0] / RGB_TO_YCBCR[0].sum()))[..., None]
            if self.cameras.shape[4] == 3
            else self.cameras
        )

    def baseline(self) -> NDArray[Any]:
        return plain_result(luma_of(self.cameras), self.description)

    def pairs(self, result: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """(result, truth) for each view that counts. Every enlarged view is new."""
        description = self.description
        given = description.views_in if description.scale == 1 else description.views_out
        return metrics.scored_views(luma_of(result), self.truth, given, self.border)

    def psnr(self, result: NDArray[Any]) -> float:
        return float(np.mean([metrics.psnr(*pair) for pair in self.pairs(result)]))

    def ssim(self, result: NDArray[Any]) -> list[float]:
        """For data ranges of 1 and 2."""
        return list(np.mean([metrics.ssim(*pair, (1, 2)) for pair in self.pairs(result)], 0))

    def psnr_of_each(self, result: NDArray[Any]) -> NDArray[Any]:
        """(OUT, OUT)"""
        side = self.description.views_out
        pairs = metrics.scored_views(luma_of(result), self.truth, side, self.border)
        return np.reshape([metrics.psnr(*pair) for pair in pairs], (side, side))


def plain_result(cameras: NDArray[Any], description: Description) -> NDArray[Any]:
    """What a blend of the views and a bicubic enlargement make, with no network."""
    views = blend(cameras, description.views_out)
    return enlarge(views, description.scale) if description.scale > 1 else views
