"""Other libraries' arrays, seen without a copy and without importing those libraries."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.errors import Error, OutOfMemoryError, brief

LEGACY_STREAM = 1  # CUDA's default stream, as both exchange protocols number it
DLPACK_ON_GPU = (2, 13)  # kDLCUDA, kDLCUDAManaged
DLPACK_KINDS = {0: "i", 1: "u", 2: "f"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _is(thing: object, library: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(library), name, ()))


def view_of(thing: Any, stream: int | None = None) -> tuple[Array, int | None]:
    """The array's memory and, if that is on a GPU, the stream on which it becomes ready."""
    try:
        return _view_of(thing, stream)
    except (TypeError, ValueError, RuntimeError, BufferError, KeyError) as error:
        raise Error(
            f"Cannot take this {type(thing).__name__} as pixels ({brief(error)}). "
            "Pass an array of uint8, uint16, float16 or float32."
        ) from error


def _view_of(thing: Any, stream: int | None) -> tuple[Array, int | None]:
    if isinstance(thing, np.ndarray):
        return np.asarray(thing), None
    if _is(thing, "torch", "Tensor"):
        thing = thing.detach()
        if thing.is_cuda and stream is None:  # torch's interface does not name its stream
            stream = stream_handle(sys.modules["torch"].cuda.current_stream(thing.device))
    if described := getattr(thing, "__cuda_array_interface__", None):
        layout = described["shape"], described["typestr"], described.get("strides")
        ready = described.get("stream") or stream or LEGACY_STREAM
        return DeviceArray.at(described["data"][0], *layout, owner=thing), ready
    if not hasattr(thing, "__dlpack__"):
        return np.asarray(thing), None
    if thing.__dlpack_device__()[0] not in DLPACK_ON_GPU:
        return np.from_dlpack(thing), None
    ready = stream or LEGACY_STREAM
    capsule = thing.__dlpack__(stream=ready)  # left unconsumed, so it frees the tensor itself
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    dtype = np.dtype(f"{DLPACK_KINDS[tensor.code]}{tensor.bits // 8}")
    strides = (
        [s * dtype.itemsize for s in tensor.strides[: tensor.ndim]] if tensor.strides else None
    )
    pointer = (tensor.data or 0) + tensor.byte_offset
    return DeviceArray.at(pointer, tensor.shape[: tensor.ndim], dtype, strides, capsule), ready


def stream_handle(stream: Any) -> int:
    """A torch, CuPy or cuda-python stream, or a plain handle."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    try:
        return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))) or LEGACY_STREAM
    except (TypeError, ValueError) as error:
        raise Error(f"{stream!r} is not a CUDA stream. Pass a stream or its handle.") from error


def empty_like(
    model: Any, shape: Sequence[int], dtype: np.dtype[Any], otherwise: Callable[..., Array]
) -> Any:
    """A new array of the library that `model` is from, if that is torch or CuPy."""
    try:
        if _is(model, "torch", "Tensor"):
            return model.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))
        if _is(model, "cupy", "ndarray"):
            with model.device:
                return sys.modules["cupy"].empty(shape, dtype)
        return otherwise(shape, dtype)
    except (MemoryError, RuntimeError, OutOfMemoryError) as error:
        raise Error(
            f"There is no memory for a result of shape {tuple(shape)} ({brief(error)}). "
            "Select fewer views."
        ) from error
