"""Strided arrays in GPU memory."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray


class DeviceArray:
    """A view of device memory. Other libraries take it through the CUDA array interface."""

    def __init__(self, layout: NDArray[Any], owner: object) -> None:
        # NumPy does the arithmetic of views on an array that it must never read.
        self._layout = layout
        self.owner = owner

    @classmethod
    def at(
        cls,
        pointer: int,
        shape: Sequence[int],
        dtype: DTypeLike,
        strides: Sequence[int] | None = None,
        owner: object = None,
    ) -> Self:
        return cls(array_at(pointer, shape, dtype, strides), owner)

    @property
    def pointer(self) -> int:
        return int(self._layout.__array_interface__["data"][0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self._layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def is_dense(self) -> bool:
        return bool(self._layout.flags.c_contiguous)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        described = self._layout.__array_interface__
        return {key: described[key] for key in ("shape", "typestr", "data", "strides", "version")}

    def __getitem__(self, index: Any) -> Self:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(p is None or p is ... or isinstance(p, int | slice) for p in parts):
            raise TypeError("A DeviceArray takes only integers and slices as indices.")
        # With an Ellipsis, even a single element stays a view.
        return type(self)(self._layout[parts if ... in parts else (*parts, ...)], self.owner)

    def __len__(self) -> int:
        return len(self._layout)

    def transpose(self, *axes: int) -> Self:
        return type(self)(self._layout.transpose(axes), self.owner)

    def reshape(self, *shape: int) -> Self:
        return type(self)(np.reshape(self._layout, shape, copy=False), self.owner)

    def overlaps(self, other: "DeviceArray") -> bool:
        return bool(np.shares_memory(self._layout, other._layout))

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype})"


Array = NDArray[Any] | DeviceArray


def address_of(array: Array) -> int:
    return array.pointer if isinstance(array, DeviceArray) else array.ctypes.data


def array_at(
    pointer: int,
    shape: Sequence[int],
    dtype: DTypeLike,
    strides: Sequence[int] | None = None,
) -> NDArray[Any]:
    """A NumPy array over memory that something else owns."""
    described = {
        "data": (pointer, False),
        "shape": tuple(shape),
        "typestr": np.dtype(dtype).str,
        "strides": None if strides is None else tuple(strides),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=described))
