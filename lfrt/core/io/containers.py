"""Light fields in one array file: NumPy's, MATLAB's `.mat`, and the field's `.h5` layouts.

Each opener returns (U, V, H, W[, C]). MATLAB wrote these formats column-major, so through HDF5
all their axes are reversed.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core import limits
from lfrt.core.crops import luma_of
from lfrt.core.encoding import Encoding
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.layouts import from_views, to_views

SUFFIXES = (".npy", ".npz", ".mat", ".h5", ".hdf5")
USUAL_NAMES = ("LF", "label", "Lr_SAI_y")  # BasicLFSR's Hr_SAI_y may be a mere enlargement
AXES = "UVHWC"
CLASSIC_MAT_BYTES = 2**31
MAT_HEADER = b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM"


def open_container(path: Path, grid: GridShape | None, key: str | None) -> NDArray[Any]:
    if path.suffix.lower() == ".npy":
        views: NDArray[Any] = _on_grid(np.lib.format.open_memmap(path, "r"), grid)
        _check_shape(path, views.shape, views.itemsize)
        return views
    if path.suffix.lower() == ".npz":
        return _open_npz(path, grid, key)
    import h5py

    return _open_hdf5(path, grid, key) if h5py.is_hdf5(path) else _open_classic_mat(path, key)


def _check_shape(path: Path, shape: Sequence[int], itemsize: int) -> None:
    if len(shape) not in (4, 5) or tuple(shape[4:]) not in ((), (1,), (3,), (4,)) or 0 in shape:
        raise Error(
            f"{path} has shape {tuple(shape)}. Save it as (U, V, H, W, C), or without C for luma."
        )
    if len(shape) == 4 and shape[3] in (1, 3, 4) and shape[2] > 4:
        raise Error(
            f"{path} has shape {tuple(shape)}, which looks like a stack of colour views. "
            "Save it as (U, V, H, W, C), or give its grid, as in --grid 5x5."
        )
    limits.check_field(path, shape, itemsize)


def _on_grid(views: NDArray[Any], grid: GridShape | None) -> NDArray[Any]:
    """A stack (U·V, H, W[, C]) is laid on the grid that the user gave."""
    is_stack = views.ndim == 3 or (views.ndim == 4 and views.shape[3] in (1, 3, 4))
    return (
        to_views(views, "stack", grid)
        if grid and is_stack and len(views) == math.prod(grid)
        else views
    )


def _open_npz(path: Path, grid: GridShape | None, key: str | None) -> NDArray[Any]:
    with np.load(path) as file:
        limits.check_bytes(path, sum(member.file_size for member in file.zip.infolist()))
        arrays = {name: _on_grid(file[name], grid) for name in file if key in (None, name)}
    views = arrays[_choose(path, {name: array.shape for name, array in arrays.items()}, key)]
    _check_shape(path, views.shape, views.itemsize)
    return views


def _choose(path: Path, shapes: Mapping[str, Sequence[int]], key: str | None) -> str:
    fields = [name for name, shape in shapes.items() if len(shape) in (4, 5)]
    names = [key] if key else [*USUAL_NAMES, *(fields if len(fields) == 1 else [])]
    if chosen := next((name for name in names if name in shapes), None):
        return chosen
    raise Error(f"{path} holds {', '.join(shapes) or 'no array'}. Name the light field with --key.")


def _open_classic_mat(path: Path, key: str | None) -> NDArray[Any]:
    from scipy import io

    found = {name: (shape, kind) for name, shape, kind in io.whosmat(path)}
    name = _choose(path, {name: shape for name, (shape, _) in found.items()}, key)
    _check_shape(path, found[name][0], np.dtype(found[name][1]).itemsize)
    return np.asarray(io.loadmat(path, variable_names=[name], mat_dtype=True)[name])


def _open_hdf5(path: Path, grid: GridShape | None, key: str | None) -> NDArray[Any]:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        arrays: dict[str, Any] = {}
        file.visititems(arrays.__setitem__)  # it follows no link out of the file
        arrays = {name: each for name, each in arrays.items() if isinstance(each, h5py.Dataset)}
        name = _choose(
            path, {name: array.shape for name, array in arrays.items()}, key and key.lstrip("/")
        )
        array = arrays[name]
        if array.external or array.is_virtual:
            raise Error(f"{path} keeps {name} in other files. Save it as one self-contained file.")
        if array.ndim == 2:
            grid = grid or _mosaic_grid(path, name, arrays)
            sides = array.shape[1] // grid[0], array.shape[0] // grid[1]
            _check_shape(path, (*grid, *sides), array.dtype.itemsize)
            return np.asarray(to_views(array[()].T, "mosaic", grid))
        backward = path.suffix.lower() == ".mat" or _is_backward(array)
        _check_shape(path, array.shape[:: -1 if backward else 1], array.dtype.itemsize)
        return np.asarray(array[()].T if backward else array[()])


def _is_backward(array: Any) -> bool:
    """MATLAB and Python both write .h5 files. The end with the two view axes tells which."""
    shape = array.shape
    colours = (1, 3, 4)
    if array.attrs.get("axes") == AXES:
        return False
    if len(shape) == 5 and (shape[0] in colours) != (shape[-1] in colours):
        return shape[0] in colours
    return math.prod(shape[-2:]) < math.prod(shape[:2])


def _mosaic_grid(path: Path, name: str, arrays: Mapping[str, Any]) -> GridShape:
    if name in ("data", "label") and {"data", "label"} <= arrays.keys():  # 2x2 beside the rest
        side = 2 * arrays[name].shape[0] // arrays["data"].shape[0]
        return side, side
    if named := re.findall(r"SR_(\d+)x(\d+)_\d+x", str(path.resolve())):  # BasicLFSR's folders
        return int(named[-1][0]), int(named[-1][1])
    raise Error(f"{path} does not say how many views its mosaic has. Give them, as in --grid 5x5.")


def write_container(path: Path, views: NDArray[Any], encoding: Encoding) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        with path.open("wb") as stream:
            np.save(stream, views)
    elif suffix == ".npz":
        with path.open("wb") as stream:
            np.savez(stream, LF=views)
    elif suffix != ".mat":
        _write_distgasr(path, views, encoding)
    else:
        _write_mat(path, views.astype(np.float32) if views.dtype == np.float16 else views)


def _write_mat(path: Path, views: NDArray[Any]) -> None:
    import h5py
    from scipy import io

    if views.nbytes < CLASSIC_MAT_BYTES:
        io.savemat(path, {"LF": views}, appendmat=False)
        return
    with h5py.File(path, "w", userblock_size=512) as file:
        kind = {"float32": "single", "float64": "double"}.get(views.dtype.name, views.dtype.name)
        file.create_dataset("LF", data=views.T).attrs["MATLAB_class"] = np.bytes_(kind)
    with path.open("r+b") as stream:
        stream.write(MAT_HEADER)


def _write_distgasr(path: Path, views: NDArray[Any], encoding: Encoding) -> None:
    """Its luma mosaics, with the views themselves beside them so that no colour is lost."""
    import h5py

    with h5py.File(path, "w") as file:
        file["LF"] = views
        file["LF"].attrs["axes"] = AXES
        if views.shape[0] == views.shape[1] > 1:
            luma = luma_of(encoding.normalised(views))
            file["data"], file["label"] = (
                from_views(v, "mosaic").T for v in (luma[np.ix_([0, -1], [0, -1])], luma)
            )
