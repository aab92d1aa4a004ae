"""The kernels as the runtime calls them, on either device."""

from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.conversion import RawFrame
from lfrt.kernels import twins
from lfrt.kernels.launcher import Launcher
from lfrt.kernels.pixels import Frame


class Ops(Protocol):
    """The arrays must be on the device that runs them. `twins` says what each one does."""

    def copy(self, source: Array, target: Array) -> None: ...

    def add(self, source: Array, target: Array) -> None: ...

    def fill(self, target: Array, value: float) -> None: ...

    def shuffle(self, planes: Array, image: Array) -> None: ...

    def unshuffle(self, image: Array, planes: Array) -> None: ...

    def measure_scale(self, frame: Frame, histogram: Array) -> None: ...

    def convert(self, raw: RawFrame, target: Array, *rig_arrays: Array) -> None: ...

    def shrink(self, camera: Array, target: Array, zoom: int) -> None: ...

    def gather(self, frame: Frame, planes: Array, non_finite: Array) -> None: ...

    def scatter(
        self, frame: Frame, planes: Array, slots: NDArray[Any], target: Array, non_finite: Array
    ) -> None: ...


# Each form takes only its own kind of array, which the casts leave to the caller.
HOST_OPS = cast(Ops, twins)


def gpu_ops(launcher: Launcher) -> Ops:
    return cast(Ops, launcher)


def copy_any_shape(ops: Ops, source: Array, target: Array) -> None:
    """The copy kernel takes four axes, so any more are looped over."""
    for index in np.ndindex(source.shape[:-4]):
        ops.copy(source[index], target[index])
