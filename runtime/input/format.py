"""How a caller's frames are stored."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lfrt.core.aliases import PathLike
from lfrt.core.buffers import PixelFormat
from lfrt.core.colour import check_bits
from lfrt.core.errors import Error
from lfrt.core.grid import as_shape, shape_text
from lfrt.core.orientation import AS_STORED, Orientation, orientation_named
from lfrt.kernels.pixels import Space
from lfrt.runtime.bundle.manifest import Manifest

if TYPE_CHECKING:
    from lfrt.core.rig import Rig


@dataclass(frozen=True)
class FrameFormat:
    channel_order: Space = "rgb"
    bits: int | None = None
    layout: str | None = None  # of a single image that holds all the views
    grid: tuple[int, int] | None = None  # of that image; by default the model's own
    pixel_format: PixelFormat | None = None
    rig: "Rig | None" = None
    orientation: str | None = None  # by default the rig's

    def __post_init__(self) -> None:
        check_bits(self.bits)
        if self.channel_order not in ("rgb", "bgr"):
            raise Error(f"channel_order is 'rgb' or 'bgr', not {self.channel_order!r}.")
        if self.layout not in (None, "mosaic", "macpi") or (self.grid and not self.layout):
            raise Error("A frame that is a single image has the `layout` 'mosaic' or 'macpi'.")
        if self.grid is not None:
            as_shape(self.grid)
        if self.orientation is not None:
            orientation_named(self.orientation)
        if self.pixel_format and self.layout == "macpi":
            raise Error(
                "A MacPI mixes its views' chroma in such a buffer. Convert it to RGB first."
            )

    @property
    def converts(self) -> bool:
        """Whether the caller's buffers must first be made into other pixels."""
        return bool(self.pixel_format or self.rig)

    @property
    def order(self) -> Orientation:
        return orientation_named(
            self.orientation or (self.rig.orientation if self.rig else AS_STORED)
        )

    def depth(self, dtype: np.dtype[Any]) -> int | None:
        return self.pixel_format.depth(dtype, self.bits) if self.pixel_format else self.bits

    def check_for(self, manifest: Manifest) -> None:
        description = manifest.description
        if self.converts and description.given_inputs:
            raise Error(
                f"{manifest.name} takes {description.cameras} pictures. A rig or a pixel format "
                "is for views alone."
            )
        is_spanned = self.rig is not None and description.spans(self.rig.grid)
        if (
            self.rig
            and not is_spanned
            and description.on(self.rig.grid).grid.cameras != self.rig.grid
        ):
            raise Error(
                f"The rig is for {shape_text(self.rig.grid)} cameras, but {manifest.name} takes "
                f"{shape_text(description.grid.cameras)}. Use a rig of those cameras."
            )
        if not description.each_view:
            self.order.cameras(description.grid.cameras)


PLAIN = FrameFormat()


def as_rig(rig: "Rig | PathLike | None") -> "Rig | None":
    """A rig, its file, or none."""
    if rig is None:
        return None
    from lfrt.core.rig import Rig  # with OpenCV, which is slow to import

    return rig if isinstance(rig, Rig) else Rig.load(rig)
