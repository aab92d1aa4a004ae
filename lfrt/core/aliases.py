"""Type names that several packages share."""

import os
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # height and width
Floats = NDArray[np.floating[Any]]
Arrays = dict[str, NDArray[Any]]  # by name
PathLike = str | os.PathLike[str]
Progress = Callable[[str], object]  # it is told the name of each step as that begins


class _HostArray(Protocol):
    def __array__(self) -> NDArray[Any]: ...


class _DlpackArray(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


# An array of the caller's own library, such as NumPy, PyTorch or CuPy.
UserArray = _HostArray | _DlpackArray | _CudaArray
