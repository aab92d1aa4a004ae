"""Light fields to disk. An output appears whole or not at all, and replaces nothing."""

import logging
import mimetypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import check_bits
from lfrt.core.display.loops import tour
from lfrt.core.display.views import check_focus
from lfrt.core.encoding import Encoding, bright_level
from lfrt.core.errors import Error
from lfrt.core.io import animation, containers, images, tiff, video
from lfrt.core.io.atomic import staged
from lfrt.core.io.files import ESLF_GRID, ImageLayout, as_path, is_eslf
from lfrt.core.layouts import from_views
from lfrt.core.threads import for_each

log = logging.getLogger("lfrt")

# In whites. A network's luma overshoots by less, and a map by more.
OVERSHOOT = 0.1
MOST_CLIPPED = 0.02  # of the values
LUMA_BLACK = 16

# Endings that name a kind of file, beside those in the standard library's table.
OTHER_FILES = (
    ".apng .avif .dng .exr .flv .hdr .heic .jxl .lfp .pfm .pkl .pt .pth .raw .wmv .y4m .yuv".split()
)


def write(
    path: str | os.PathLike[str],
    views: NDArray[Any],
    *,
    layout: ImageLayout | None = None,
    image_format: str = "png",
    focus: float | None = None,
    bits: int | None = None,
) -> None:
    """Write (U, V, H, W[, C]) in the form that the path's ending names, or else as a folder.

    A single image needs a `layout`. A folder gets `view_UU_VV` files in the `image_format`.
    An animation keeps still what lies at the disparity `focus`, by default the scene's middle.
    `bits` is the pixels' depth, where their type does not give it. By default it is found.
    """
    path = as_path(path)
    views = np.asarray(views)
    if views.shape[4:] not in ((), (1,), (3,)) or views.ndim < 4 or not views.size:
        raise Error(f"Cannot write shape {views.shape}. Pass (U, V, H, W, C) or (U, V, H, W).")
    if views.ndim == 4 and views.shape[3] == 3:
        raise Error(
            f"Shape {views.shape} looks like a list of colour views. Pass views[None], for one row."
        )
    if views.dtype.kind != "f" and views.dtype not in (np.uint8, np.uint16):
        raise Error(f"Cannot write {views.dtype} pixels. Convert them to uint8, uint16 or float.")
    check_bits(bits)
    check_focus(focus)
    encoding = Encoding.of(views, bits)
    is_plain_float = views.dtype.kind == "f" and views.shape[4:] != (3,) and bits is None
    if is_plain_float and path.suffix.lower() not in containers.SUFFIXES:
        _refuse_map(path, views, encoding)
    write_views(path, views, encoding, layout, image_format, focus)


def _refuse_map(path: Path, values: NDArray[Any], encoding: Encoding) -> None:
    """Floats of one channel may be luma, or a map such as disparity, which an image would clip."""
    shares = (encoding if bright_level(values) > LUMA_BLACK else Encoding()).to_unit(values)
    clipped = float(np.mean(np.abs(shares - 0.5) > 0.5 + OVERSHOOT))
    finding = (
        f"The values run from {values.min():.3g} to {values.max():.3g}, and {path.name} would clip "
        f"{clipped:.1%} of them. If they are a map, write .npy, or scale them to 0 to 1."
    )
    if clipped > MOST_CLIPPED:
        raise Error(finding)
    if clipped:
        log.warning("%s", finding)


def write_views(
    path: Path,
    views: NDArray[Any],
    encoding: Encoding,
    layout: ImageLayout | None = None,
    image_format: str = "png",
    focus: float | None = None,
) -> None:
    check_image_format(image_format)
    check_suffix(path)
    suffix = path.suffix.lower()
    is_loop = suffix in animation.SUFFIXES or (suffix == ".webp" and not layout)
    if suffix in images.SUFFIXES and not (
        is_loop or is_eslf(path) or layout in ("mosaic", "macpi")
    ):
        raise Error(f"{path} is a single image. Give its layout, as in layout='mosaic'.")
    if not is_one_file(path):
        named: Any = {(u, v): views[u, v] for u, v in np.ndindex(views.shape[:2])}
        write_folder(path, named, encoding, image_format)
        return
    with staged(path) as scratch:
        if path.suffix.lower() in containers.SUFFIXES:
            containers.write_container(scratch, views, encoding)
        elif is_loop:
            animation.write_animation(scratch, tour(views, focus), encoding)
        elif is_eslf(path):
            images.write_image(scratch, from_views(_in_eslf_grid(views), "macpi"), encoding)
        else:
            images.write_image(scratch, from_views(views, layout or "mosaic"), encoding)


def write_maps(path: Path, maps: NDArray[Any]) -> None:
    """(U, V, H, W) values that are no picture, and so stay floats in every form."""
    if path.suffix.lower() in containers.SUFFIXES:
        write_views(path, maps, Encoding())
        return
    with staged(path) as scratch:
        if is_one_file(path):
            tiff.write_floats(scratch, from_views(maps, "mosaic"))
            return
        scratch.mkdir()
        for u, v in np.ndindex(maps.shape[:2]):
            tiff.write_floats(scratch / f"{view_name(u, v)}.tif", maps[u, v])


def write_map(path: Path, values: NDArray[Any]) -> None:
    """One (H, W) map, into a file that `holds_floats`."""
    if path.suffix.lower() == ".npy":
        with path.open("wb") as stream:  # NumPy would add ".npy" to a name in capitals
            np.save(stream, values)
    else:
        tiff.write_floats(path, values)


def holds_floats(path: Path) -> bool:
    return path.suffix.lower() in (*containers.SUFFIXES, ".tif", ".tiff")


def check_map_output(path: Path) -> None:
    if is_one_file(path) and not holds_floats(path):
        raise Error(
            f"The result is a map, which {path.name} would clip. Write .npy, .mat, .h5 or .tif."
        )


def is_one_file(path: Path) -> bool:
    return path.suffix.lower() in (*containers.SUFFIXES, *images.SUFFIXES, *animation.SUFFIXES)


def check_image_format(image_format: str) -> None:
    if f".{image_format}" not in images.SUFFIXES:
        raise Error(f"There is no image format {image_format!r}. Choose png, tif, bmp or jpg.")


def check_suffix(path: Path) -> None:
    files = {*mimetypes.MimeTypes().types_map[True], *OTHER_FILES, *video.SUFFIXES}
    if path.suffix.lower() in files and not (is_one_file(path) or path.is_dir()):
        raise Error(
            f"lfrt does not write {path.suffix} files. Name a folder, an image, or one of "
            f"{', '.join([*containers.SUFFIXES, *animation.SUFFIXES])}."
        )
    if path.suffix.lower() in animation.VIDEOS:
        video.pyav()


def _in_eslf_grid(views: NDArray[Any]) -> NDArray[Any]:
    """Centred among black views, where the central crop finds them again."""
    spare = np.subtract(ESLF_GRID, views.shape[:2])
    if spare.min() < 0:
        raise Error("An ESLF image holds up to 14x14 views. Choose another format.")
    return np.pad(views, [*((n // 2, n - n // 2) for n in spare), *[(0, 0)] * (views.ndim - 2)])


def view_name(u: float, v: float) -> str:
    return f"view_{u:02g}_{v:02g}"


def write_folder(
    path: Path,
    views: Mapping[tuple[float, float], NDArray[Any]],
    encoding: Encoding,
    image_format: str,
) -> None:
    with staged(path) as scratch:
        scratch.mkdir()

        def write_view(place: tuple[float, float]) -> None:
            name = f"{view_name(*place)}.{image_format}"
            images.write_image(scratch / name, views[place], encoding)

        for_each(write_view, views)
