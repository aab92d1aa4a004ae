"""Light fields on disk: folders of views, single images and `.npy` arrays."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lfcore import images, naming
from lfcore.atomic import staged
from lfcore.colour import from_unit
from lfcore.errors import Error, brief
from lfcore.layouts import to_views

ImageLayout = Literal["mosaic", "macpi"]
ESLF_GRID = (14, 14)


@dataclass(frozen=True)
class Stored:
    """A light field whose views are decoded only when they are asked for."""

    path: Path
    grid: tuple[int, int]
    take: Callable[[Sequence[int], Sequence[int]], NDArray[Any]]  # view rows, view columns


def read(
    path: str | os.PathLike[str],
    *,
    layout: ImageLayout | None = None,
    grid: tuple[int, int] | None = None,
) -> NDArray[Any]:
    """Every stored view, as (U, V, H, W, C) in the stored dtype and without alpha.

    A single image needs its `layout` and `grid`. A four-axis `.npy` is luma, and stays so.
    """
    stored = open_views(Path(path), layout, grid)
    return stored.take(range(stored.grid[0]), range(stored.grid[1]))


def open_views(
    path: Path, layout: ImageLayout | None = None, grid: tuple[int, int] | None = None
) -> Stored:
    grid = None if grid is None else (grid[0], grid[1])
    try:
        if path.is_dir():
            return _open_folder(path, grid)
        path.stat()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if path.suffix.lower() == ".npy":
        views = _open_array(path)
    elif path.suffix.lower() in images.SUFFIXES:
        views = _open_image(path, layout, grid)
    else:
        raise Error(f"lfrt does not read {path.name}. Give a folder of views, an image or a .npy.")
    native = views.dtype.newbyteorder("=")
    return Stored(
        path,
        (views.shape[0], views.shape[1]),
        lambda rows, columns: np.asarray(views[np.ix_(rows, columns)], native),
    )


def scenes_in(path: Path) -> list[Path]:
    """The light fields in a folder of them, or else the path itself."""
    entries = _visible(path) if path.is_dir() else []
    inner = [entry for entry in entries if entry.is_dir() or entry.suffix.lower() == ".npy"]
    pictures = [entry for entry in entries if entry.suffix.lower() in images.SUFFIXES]
    return inner if inner and len(pictures) < 4 else [path]


def _visible(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "__"))]


def _open_folder(folder: Path, grid: tuple[int, int] | None) -> Stored:
    files = naming.arrange(
        folder, (f for f in _visible(folder) if f.suffix.lower() in images.SUFFIXES), grid
    )

    def take(rows: Sequence[int], columns: Sequence[int]) -> NDArray[Any]:
        first_file = files[rows[0]][columns[0]]
        first = images.read_image(first_file)
        views = np.empty((len(rows), len(columns), *first.shape), first.dtype)
        for u, v in np.ndindex(views.shape[:2]):
            file = files[rows[u]][columns[v]]
            view = images.read_image(file) if u or v else first
            if (view.shape[:2], view.dtype) != (first.shape[:2], first.dtype):
                raise Error(
                    f"{file} is {_describe(view)}, but {first_file.name} is {_describe(first)}. "
                    "Save every view at one size and depth."
                )
            if view.shape[2] > views.shape[4]:  # PNG optimisers save a colourless view as grey
                views = views.repeat(3, 4)
            views[u, v] = view
        return views

    return Stored(folder, (len(files), len(files[0])), take)


def _describe(image: NDArray[Any]) -> str:
    return f"{image.shape[1]}x{image.shape[0]} {image.dtype}"


def _open_array(path: Path) -> NDArray[Any]:
    try:
        views: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # a damaged header trips NumPy's parser in many ways
        raise Error(f"{path} is not a whole array ({brief(error)}). Save it again.") from error
    if views.shape[4:] not in ((), (1,), (3,), (4,)) or views.ndim < 4 or not views.size:
        raise Error(
            f"{path} has shape {views.shape}. Save it as (U, V, H, W, C), or (U, V, H, W) for luma."
        )
    return views[..., :3] if views.ndim == 5 else views


def _open_image(path: Path, layout: str | None, grid: tuple[int, int] | None) -> NDArray[Any]:
    if path.stem.lower().endswith("_eslf"):
        layout, grid = layout or "macpi", grid or ESLF_GRID
    if layout not in ("mosaic", "macpi") or grid is None:
        raise Error(
            f"{path} is a single image. Give its layout (mosaic or macpi) and its grid, "
            "as in --layout macpi --grid 7x7."
        )
    return to_views(images.read_image(path), "mosaic" if layout == "mosaic" else "macpi", grid)


def write(path: str | os.PathLike[str], views: NDArray[Any]) -> None:
    """Write (U, V, H, W[, C]) as a `.npy` file or as a folder of `view_UU_VV.png`.

    Floats become 16-bit in a PNG. The output appears whole or not at all, and replaces nothing.
    """
    views = np.asarray(views)
    if views.shape[4:] not in ((), (1,), (3,)) or views.ndim < 4 or not views.size:
        raise Error(f"Cannot write shape {views.shape}. Pass (U, V, H, W, C) or (U, V, H, W).")
    if views.ndim == 4 and views.shape[3] == 3:
        raise Error(
            f"Shape {views.shape} looks like a list of colour views. Pass views[None], for one row."
        )
    write_as(Path(path), views, {(u, v): views[u, v] for u, v in np.ndindex(views.shape[:2])})


def write_as(
    path: Path, array: NDArray[Any], views: Mapping[tuple[float, float], NDArray[Any]]
) -> None:
    """Write `array` if the path names a `.npy` file, and otherwise each of `views` by position."""
    if array.dtype.kind != "f" and array.dtype not in (np.uint8, np.uint16):
        raise Error(f"Cannot write {array.dtype} pixels. Convert them to uint8, uint16 or float.")
    with staged(path) as scratch:
        if path.suffix.lower() == ".npy":
            with scratch.open("wb") as file:
                np.save(file, array)
            return
        scratch.mkdir()
        names = [scratch / f"view_{u:02g}_{v:02g}.png" for u, v in views]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(_write_view, names, views.values()))


def _write_view(path: Path, view: NDArray[Any]) -> None:
    if view.dtype.kind == "f":
        if not np.isfinite(view).all():
            raise Error(f"{path.name} holds NaN or infinity, which a PNG cannot. Write a .npy.")
        view = from_unit(view.astype(np.float32), np.dtype(np.uint16))
    images.write_png(path, view)
