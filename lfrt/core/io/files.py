"""Light fields from disk: folders of views, single images and array files."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lfrt.core import limits
from lfrt.core.crops import Stored
from lfrt.core.encoding import FileFacts, is_same_colour_space
from lfrt.core.errors import Error, brief
from lfrt.core.grid import as_shape
from lfrt.core.io import containers, images, naming, stereo_files
from lfrt.core.layouts import to_views
from lfrt.core.packing import cropped_to_fit, packing_of, panels_of

ImageLayout = Literal["mosaic", "macpi"]
ESLF_GRID = (14, 14)
SIDECARS = (
    ".json",
    ".txt",
    ".xml",
    ".xmp",
    ".yaml",
    ".yml",
    ".cfg",
    ".pfm",
    ".exr",
    ".dng",
    ".raw",
)


def read(
    path: str | os.PathLike[str],
    *,
    layout: ImageLayout | None = None,
    grid: tuple[int, int] | None = None,
    key: str | None = None,
) -> NDArray[Any]:
    """Every stored view, as (U, V, H, W, C) in the stored dtype and without alpha.

    A single image needs its `layout` and `grid`, unless it holds one row of cameras. `key` picks
    among a container's arrays. Luma, which is stored with no colour axis, stays (U, V, H, W).
    """
    stored = open_views(as_path(path), layout, grid, key)
    return stored.take(range(stored.grid[0]), range(stored.grid[1]))


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"Expected a path, and got {path!r}. Pass a string or a Path.")
    return Path(path)


def open_views(
    path: Path,
    layout: str | None = None,
    grid: tuple[int, int] | None = None,
    key: str | None = None,
) -> Stored:
    if grid is not None:
        grid = as_shape(grid)
    try:
        if path.is_dir():
            return _open_folder(path, grid)
        limits.check_bytes(path, path.stat().st_size)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    facts: Callable[[], FileFacts] = FileFacts
    is_image = path.suffix.lower() in images.SUFFIXES
    if path.suffix.lower() in containers.SUFFIXES:
        views = _open_container(path, grid, key)
    elif is_image and (layout or is_eslf(path)):
        views = _open_image(path, layout, grid)
        facts = partial(images.image_facts, path)
    elif is_image or is_stereo_file(path):
        pictures, found = stereo_files.read_pictures(path)
        views = _as_one_row(path, pictures, grid)
        facts = partial(FileFacts, *found)
        grid = grid and (1, max(grid))
    else:
        raise Error(
            f"lfrt does not read {path.name}. Give a folder of views, an image, .mpo, .heic, .npy, "
            ".npz, .mat or .h5."
        )

    if grid not in (None, views.shape[:2]):
        raise Error(f"{path} holds {views.shape[0]}x{views.shape[1]} views. Leave the grid out.")

    def take(rows: Sequence[int], columns: Sequence[int]) -> NDArray[Any]:
        taken = _allocate(
            path, (len(rows), len(columns), *views.shape[2:]), views.dtype.newbyteorder("=")
        )
        for u, v in np.ndindex(taken.shape[:2]):
            taken[u, v] = views[rows[u], columns[v]]
        return taken

    return Stored(path, (views.shape[0], views.shape[1]), take, facts)


def is_stereo_file(path: Path) -> bool:
    return path.suffix.lower() in stereo_files.SUFFIXES


def _as_one_row(
    path: Path, pictures: list[NDArray[Any]], grid: tuple[int, int] | None
) -> NDArray[Any]:
    """A file's several pictures, or else the panels of its one."""
    if len(pictures) == 1:
        packing = grid or packing_of(pictures[0], path)
        if packing is None or min(packing) > 1:
            raise _single_image(path)
        pictures = panels_of(pictures[0], packing)
    return np.stack(cropped_to_fit(pictures))[None]


def _single_image(path: Path) -> Error:
    return Error(
        f"{path} is a single image. Give its layout (mosaic or macpi) and its grid, "
        "as in --layout macpi --grid 7x7, or --grid 1x2 for a pair side by side."
    )


def _allocate(source: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    limits.check_field(source, shape, dtype.itemsize)
    try:
        return np.empty(shape, dtype)
    except MemoryError as error:
        raise Error(f"{source} does not fit in this machine's memory. Crop it.") from error


def _open_container(path: Path, grid: tuple[int, int] | None, key: str | None) -> NDArray[Any]:
    try:
        views = containers.open_container(path, grid, key)
    except Error:
        raise
    except MemoryError as error:
        raise Error(f"{path} does not fit in this machine's memory. Crop it.") from error
    except Exception as error:  # a damaged header trips each library in many ways
        raise Error(f"{path} is not a whole array file ({brief(error)}). Save it again.") from error
    if views.dtype.kind not in "uif":
        raise Error(f"{path} holds {views.dtype}. Save it as uint8, uint16 or float.")
    return views[..., :3] if views.ndim == 5 else views


def is_eslf(path: Path) -> bool:
    return path.stem.lower().endswith("_eslf")


def scenes_in(path: Path) -> list[Path]:
    """The light fields in a folder of them, at any depth, or else the path itself."""
    inner = (
        [scene for entry in scenes_beside(path) for scene in scenes_in(entry)]
        if path.is_dir()
        else []
    )
    return [path] * (holds_views(path) or not inner) + inner


def scenes_beside(folder: Path, entries: list[Path] | None = None) -> list[Path]:
    """Its folders and array files. Beside views, those are often depth maps, so each is tried."""
    entries = visible(folder) if entries is None else entries
    inner = [
        e
        for e in entries
        if e.is_dir() or e.suffix.lower() in containers.SUFFIXES or is_eslf(e) or is_stereo_file(e)
    ]
    if not holds_views(folder, entries):
        return inner
    return [e for e in inner if not naming.COMPANIONS.search(e.stem.lower()) and opens(e)]


def holds_views(folder: Path, entries: list[Path] | None = None) -> bool:
    """A picture that is named after another input is its preview, and not a view."""
    if entries is None:
        entries = visible(folder) if folder.is_dir() else []
    pictures = [e for e in entries if e.suffix.lower() in images.SUFFIXES and not is_eslf(e)]
    inputs = [
        e.stem.removesuffix("_eslf")
        for e in set(entries) - set(pictures)
        if e.suffix.lower() not in SIDECARS
    ]
    previews = re.compile(
        rf"(\w+_)?({'|'.join(map(re.escape, inputs)) or '(?!)'})([\W_]+[a-zA-Z]+)?"
    )
    views = [p for p in pictures if not previews.fullmatch(p.stem)]
    return len(views) >= (4 if inputs else 2) and not (
        inputs and all(naming.COMPANIONS.search(v.stem.lower()) for v in views)
    )


def opens(path: Path) -> bool:
    try:
        open_views(path)
    except Error:
        return False
    return True


def visible(folder: Path) -> list[Path]:
    return [entry for entry in sorted(folder.iterdir()) if not entry.name.startswith((".", "__"))]


def _open_folder(folder: Path, grid: tuple[int, int] | None) -> Stored:
    files = naming.arrange(
        folder, (f for f in visible(folder) if f.suffix.lower() in images.SUFFIXES), grid
    )
    return _open_files(folder, files)


def open_listed(paths: Sequence[Path], grid: tuple[int, int] | None = None) -> Stored:
    """One image for each camera, row by row."""
    if any(path.suffix.lower() not in images.SUFFIXES for path in paths):
        raise Error(
            f"Got {len(paths)} inputs. Name one light field, or one image for each camera, row by "
            "row. For many light fields, use `lfrt batch`."
        )
    rows, columns = grid or naming.usual_grid(len(paths))
    if rows * columns != len(paths):
        remedy = "Leave --grid out; --views sets the result's." if grid else "Give their --grid."
        raise Error(f"{len(paths)} images are not {rows}x{columns} views. {remedy}")
    folder = paths[0].parent.resolve()  # messages name it, and "." would say nothing
    return _open_files(folder, [paths[row * columns :][:columns] for row in range(rows)])


def _open_files(folder: Path, files: Sequence[Sequence[Path]]) -> Stored:
    limits.check_field(folder, (len(files), len(files[0]), 1, 1), 1)

    listed = [file for row in files for file in row]

    @cache
    def of_a_rig() -> dict[Path, NDArray[Any]]:
        return dict(zip(listed, cropped_to_fit(list(map(images.read_image, listed))), strict=True))

    def picture(file: Path) -> NDArray[Any]:
        """A few cameras are read together, since they may have to be cropped to one size."""
        return of_a_rig()[file] if len(listed) <= naming.LONGEST_ROW else images.read_image(file)

    def take(rows: Sequence[int], columns: Sequence[int]) -> NDArray[Any]:
        first_file = files[rows[0]][columns[0]]
        first = picture(first_file)
        views = _allocate(folder, (len(rows), len(columns), *first.shape), first.dtype)
        for u, v in np.ndindex(views.shape[:2]):
            file = files[rows[u]][columns[v]]
            view = picture(file) if u or v else first
            if (view.shape[:2], view.dtype) != (first.shape[:2], first.dtype):
                raise Error(
                    f"{file} is {_describe(view)}, but {first_file.name} is {_describe(first)}. "
                    "Save every view at one size and depth."
                )
            if view.shape[2] > views.shape[4]:  # PNG optimisers save a colourless view as grey
                views = views.repeat(3, 4)
            views[u, v] = view
        return views

    def facts() -> FileFacts:
        corners = [files[u][v] for u in (0, -1) for v in (0, -1)]
        first, *others = map(images.image_facts, corners)
        profiles = [each.profile for each in (first, *others) if each.profile]
        if not all(is_same_colour_space(profiles[0], other) for other in profiles[1:]):
            raise Error(f"The views of {folder} have different colour profiles. Save them alike.")
        return first._replace(profile=next(iter(profiles), None))

    return Stored(folder, (len(files), len(files[0])), take, facts)


def _describe(image: NDArray[Any]) -> str:
    return f"{image.shape[1]}x{image.shape[0]} {image.dtype}"


def _open_image(path: Path, layout: str | None, grid: tuple[int, int] | None) -> NDArray[Any]:
    if is_eslf(path):
        layout = layout or "macpi"
        grid = grid or ESLF_GRID
    if layout not in ("mosaic", "macpi") or grid is None:
        raise _single_image(path)
    image = images.read_image(path)
    if layout == "mosaic" and sorted(grid) == [1, 2]:  # a stereo pair may have an odd pixel
        image = image[: len(image) // grid[0] * grid[0], : image.shape[1] // grid[1] * grid[1]]
    return to_views(image, "mosaic" if layout == "mosaic" else "macpi", grid)
