"""A frame that must outlast its caller's buffer."""

from typing import Any

import numpy as np

from lfrt.core.arrays import DeviceArray
from lfrt.kernels.launcher import Launcher
from lfrt.kernels.ops import HOST_OPS, copy_any_shape, gpu_ops
from lfrt.runtime.devices.base import Device
from lfrt.runtime.interop import empty_like, view_of


def kept_copy(frame: object, device: Device) -> Any:
    """In the same form and library, where the frame lives."""
    if isinstance(frame, list | tuple):
        return [kept_copy(part, device) for part in frame]
    source, stream = view_of(frame)
    if not isinstance(source, DeviceArray):
        copy = empty_like(frame, source.shape, source.dtype, np.empty)
        copy_any_shape(HOST_OPS, source, view_of(copy)[0])
        return copy
    gpu = device.gpu
    if gpu is None or stream is None:
        return frame  # the engine will refuse it
    copy = empty_like(frame, source.shape, source.dtype, gpu.empty)
    ops = gpu_ops(Launcher(lambda launch: gpu.launch(launch, stream)))
    copy_any_shape(ops, source, view_of(copy)[0])
    gpu.call("cuStreamSynchronize", stream)
    return copy
