"""Light fields to disk. An output appears whole or not at all, and replaces nothing."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.io import containers, images
from lfrt.core.io.atomic import staged
from lfrt.core.io.files import ESLF_GRID, ImageLayout, is_eslf
from lfrt.core.layouts import from_views


def write(
    path: str | os.PathLike[str],
    views: NDArray[Any],
    *,
    layout: ImageLayout | None = None,
    image_format: str = "png",
) -> None:
    """Write (U, V, H, W[, C]) in the form that the path's ending names, or else as a folder.

    A single image needs a `layout`. A folder gets `view_UU_VV` files in the `image_format`.
    """
    path, views = Path(path), np.asarray(views)
    if views.shape[4:] not in ((), (1,), (3,)) or views.ndim < 4 or not views.size:
        raise Error(f"Cannot write shape {views.shape}. Pass (U, V, H, W, C) or (U, V, H, W).")
    if views.ndim == 4 and views.shape[3] == 3:
        raise Error(
            f"Shape {views.shape} looks like a list of colour views. Pass views[None], for one row."
        )
    if views.dtype.kind != "f" and views.dtype not in (np.uint8, np.uint16):
        raise Error(f"Cannot write {views.dtype} pixels. Convert them to uint8, uint16 or float.")
    check_output(path, layout, image_format)
    if not is_one_file(path):
        write_folder(
            path, {(u, v): views[u, v] for u, v in np.ndindex(views.shape[:2])}, image_format
        )
        return
    with staged(path) as scratch:
        if path.suffix.lower() in containers.SUFFIXES:
            containers.write_container(scratch, views)
        elif is_eslf(path):
            images.write_image(scratch, from_views(_in_eslf_grid(views), "macpi"))
        else:
            images.write_image(scratch, from_views(views, layout or "mosaic"))


def is_one_file(path: Path) -> bool:
    return path.suffix.lower() in (*containers.SUFFIXES, *images.SUFFIXES)


def check_output(path: Path, layout: str | None, image_format: str) -> None:
    if f".{image_format}" not in images.SUFFIXES:
        raise Error(f"There is no image format {image_format!r}. Choose png, tif, bmp or jpg.")
    if (
        path.suffix.lower() in images.SUFFIXES
        and not is_eslf(path)
        and layout not in ("mosaic", "macpi")
    ):
        raise Error(f"{path} is a single image. Give its layout, as in --output-layout mosaic.")


def _in_eslf_grid(views: NDArray[Any]) -> NDArray[Any]:
    """Centred among black views, where the central crop finds them again."""
    spare = np.subtract(ESLF_GRID, views.shape[:2])
    if spare.min() < 0:
        raise Error("An ESLF image holds up to 14x14 views. Choose another format.")
    return np.pad(views, [*((n // 2, n - n // 2) for n in spare), *[(0, 0)] * (views.ndim - 2)])


def view_name(u: float, v: float) -> str:
    return f"view_{u:02g}_{v:02g}"


def write_folder(
    path: Path, views: Mapping[tuple[float, float], NDArray[Any]], image_format: str
) -> None:
    with staged(path) as scratch, ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        scratch.mkdir()
        names = [scratch / f"{view_name(u, v)}.{image_format}" for u, v in views]
        list(pool.map(images.write_image, names, views.values()))
