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
        if description.makes_map or not (scale > 1 or description.grid.adds_views):
            raise Error("This model adds neither views nor pixels to score. Use `lfrt verify`.")
        for port in description.given_inputs:
            if port.colour == "map" or scale % port.scale:
                raise Error(f"A scene holds nothing that could be {port.name!r}. Use `lfrt run`.")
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
        return luma_of(self.description.grid.truth(self.stored))

    @cached_property
    def cameras(self) -> NDArray[Any]:
        """The model's input, as floats and in the scene's colours."""
        views = to_unit(self.description.grid.captured(self.stored))
        scale = self.description.scale
        return shrink(views, scale) if scale > 1 else views

    @cached_property
    def given(self) -> NDArray[Any]:
        return self._as_given(self.cameras)

    @property
    def images(self) -> dict[str, NDArray[Any]]:
        """A hybrid rig's further image is the scene's central view, at the size that it takes."""
        rows, columns = self.stored.shape[:2]
        centre = to_unit(self.stored[None, None, rows // 2, columns // 2])
        images = {}
        for port in self.description.given_inputs:
            smaller = self.description.scale // port.scale
            images[port.name] = self._as_given(shrink(centre, smaller) if smaller > 1 else centre)
        return {name: image[0, 0] for name, image in images.items()}

    def _as_given(self, views: NDArray[Any]) -> NDArray[Any]:
        """As little as decides the luma. Grey, unlike luma, is brightened if a model wants it."""
        if self.description.planes == 3 or views.shape[4:] != (3,):
            return views
        return np.asarray(views @ np.float32(RGB_TO_YCBCR[0] / RGB_TO_YCBCR[0].sum()))[..., None]

    def baseline(self) -> NDArray[Any]:
        return plain_result(luma_of(self.cameras), self.description)

    def pairs(self, result: NDArray[Any]) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """(result, truth) for each view that counts. Every enlarged view is new."""
        description = self.description
        given = description.grid if description.scale == 1 else None
        return metrics.scored_views(luma_of(result), self.truth, given, self.border)

    def psnr(self, result: NDArray[Any]) -> float:
        return float(np.mean([metrics.psnr(*pair) for pair in self.pairs(result)]))

    def ssim(self, result: NDArray[Any]) -> list[float]:
        """For data ranges of 1 and 2."""
        return list(np.mean([metrics.ssim(*pair, (1, 2)) for pair in self.pairs(result)], 0))

    def psnr_of_each(self, result: NDArray[Any]) -> NDArray[Any]:
        """In the shape of the result's grid."""
        pairs = metrics.scored_views(luma_of(result), self.truth, None, self.border)
        return np.reshape([metrics.psnr(*pair) for pair in pairs], self.truth.shape[:2])


def plain_result(cameras: NDArray[Any], description: Description) -> NDArray[Any]:
    """What a blend of the views and a bicubic enlargement make, with no network."""
    views = description.grid.blend(cameras)
    return enlarge(views, description.scale) if description.scale > 1 else views
