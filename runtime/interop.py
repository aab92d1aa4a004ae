"""Other libraries' arrays, seen without a copy and without importing those libraries."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.errors import Error, OutOfMemoryError, brief, require
from lfrt.kernels.driver import extra_for

LEGACY_STREAM = 1  # CUDA's default stream, as both exchange protocols number it
DLPACK_ON_GPU = (2, 13)  # kDLCUDA, kDLCUDAManaged


def _is(array: object, library: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(library), name, ()))


def view_of(array: object, stream: int | None = None) -> tuple[Array, int | None]:
    """The array's memory and, if that is on a GPU, the stream on which it becomes ready."""
    try:
        return _view_of(array, stream)
    except (TypeError, ValueError, RuntimeError, BufferError, KeyError) as error:
        raise Error(
            f"Cannot take this {type(array).__name__} as pixels ({brief(error)}). "
            "Pass an array of uint8, uint16, float16 or float32."
        ) from error


def _view_of(array: Any, stream: int | None) -> tuple[Array, int | None]:
    if isinstance(array, np.ndarray):
        return np.asarray(array), None
    if _is(array, "torch", "Tensor"):
        array = array.detach()
        if array.is_cuda and stream is None:  # torch's interface does not name its stream
            stream = stream_handle(sys.modules["torch"].cuda.current_stream(array.device))
    if described := getattr(array, "__cuda_array_interface__", None):
        layout = described["shape"], described["typestr"], described.get("strides")
        ready = described.get("stream") or stream or LEGACY_STREAM
        return DeviceArray.at(described["data"][0], *layout, owner=array), ready
    if not hasattr(array, "__dlpack__"):
        return np.asarray(array), None
    if array.__dlpack_device__()[0] not in DLPACK_ON_GPU:
        return np.from_dlpack(array), None
    ready = stream or LEGACY_STREAM
    return _through_dlpack(array, ready), ready


def _through_dlpack(array: object, stream: int) -> DeviceArray:
    """cuda.core is slow to import, and only libraries with no CUDA array interface need it."""
    utilities = require("cuda.core.utils", extra_for("cuda"), "A GPU array that has only DLPack")
    view = utilities.StridedMemoryView.from_dlpack(array, stream_ptr=stream)
    strides = view.strides and [stride * view.dtype.itemsize for stride in view.strides]
    return DeviceArray.at(view.ptr, view.shape, view.dtype, strides, owner=view)


def stream_handle(stream: object) -> int:
    """A torch, CuPy or cuda-python stream, or a plain handle."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle: Any = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    try:
        return int(handle) or LEGACY_STREAM
    except (TypeError, ValueError) as error:
        raise Error(f"{stream!r} is not a CUDA stream. Pass a stream or its handle.") from error


def empty_like(
    example: Any, shape: Sequence[int], dtype: np.dtype[Any], otherwise: Callable[..., Array]
) -> Any:
    """A new array of the library that `example` is from, if that is torch or CuPy."""
    try:
        if _is(example, "torch", "Tensor"):
            return example.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        if _is(example, "cupy", "ndarray"):
            with example.device:
                return sys.modules["cupy"].empty(shape, dtype)
        return otherwise(shape, dtype)
    except (MemoryError, RuntimeError, OutOfMemoryError) as error:
        raise Error(
            f"There is no memory for a result of shape {tuple(shape)} ({brief(error)}). "
            "Select fewer views."
        ) from error
