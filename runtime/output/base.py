"""What the tile loop needs of a model's last stage."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.kernels.pixels import Frame
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.devices.base import Device, FrameJob
from lfrt.runtime.request import Output, Request
from lfrt.runtime.tiling.box import Box


class TileTargets(NamedTuple):
    """Where one tile's views go."""

    frame: Frame  # the cameras, from the interior's first pixel on
    interior: Box  # in the frame
    inside: Box  # the same, within the tile's window
    # For each output, its runs of slots and the views that they fill.
    outputs: list[tuple[Output, list[tuple[NDArray[Any], Array]]]]


class LastStage(Protocol):
    def view_groups(self, request: Request) -> list[slice]:
        """The views that it makes at a time."""

    def write(self, request: Request, job: FrameJob, views: slice, targets: TileTargets) -> None:
        """Make one group of views for one tile, in the caller's pixels."""


class StageKernel(LastStage, Protocol):
    """A last stage that needs no back end. If it cannot run, it raises `KernelError`."""

    bytes_a_pixel: ClassVar[int]  # the memory that it takes, for each pixel of the whole frame

    def __init__(
        self,
        manifest: Manifest,
        inputs: Mapping[str, Array],
        device: Device,
        allocate: Callable[..., Array],
    ) -> None: ...
