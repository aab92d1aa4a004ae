"""A frame that must outlast its caller's buffer."""

from typing import Any

import numpy as np

from lfrt.core.arrays import DeviceArray
from lfrt.kernels.launcher import Launcher
from lfrt.runtime.devices.base import Device
from lfrt.runtime.interop import empty_like, view_of


def kept_copy(frame: Any, device: Device) -> Any:
    """In the same form and library, where the frame lives."""
    if isinstance(frame, list | tuple):
        return [kept_copy(part, device) for part in frame]
    source, stream = view_of(frame)
    gpu = device.gpu
    if isinstance(source, DeviceArray) and (gpu is None or stream is None):
        return frame  # the engine will refuse it
    on_gpu = gpu if isinstance(source, DeviceArray) else None
    copy = empty_like(frame, source.shape, source.dtype, on_gpu.empty if on_gpu else np.empty)
    target, _ = view_of(copy)
    if isinstance(source, DeviceArray) and isinstance(target, DeviceArray) and on_gpu and stream:
        ops = Launcher(lambda launch: on_gpu.launch(launch, stream))
        for index in np.ndindex(source.shape[:-4]):  # the copy kernel takes four axes
            ops.copy(source[index], target[index])
        on_gpu.call("cuStreamSynchronize", stream)
    else:
        np.copyto(np.asarray(target), np.asarray(source))
    return copy
