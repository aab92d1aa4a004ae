"""TIFF files, whose samples may be planar, inverted, indexed, packed or beside an alpha."""

import io
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import from_unit, white_level
from lfrt.core.encoding import FileFacts
from lfrt.core.errors import Error, brief
from lfrt.core.limits import MAX_IMAGE_PIXELS


def read_tiff(path: Path, data: bytes) -> NDArray[Any]:
    """(H, W, C) in RGB or grey, upright and without alpha."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            series = file.series[0]
            page: Any = series.keyframe
            if series.size > 4 * MAX_IMAGE_PIXELS:
                raise Error(f"{path} is past the limit of {MAX_IMAGE_PIXELS:,} pixels. Crop it.")
            pixels = _channels_last(path, series.asarray(), series.axes)
            kind = page.photometric.name
            turn = page.tags.valueof("Orientation", 1)
            if kind == "PALETTE":
                pixels = (page.colormap.T[pixels[..., 0]] >> 8).astype(np.uint8)
            else:
                pixels = _full_range(pixels, page.bitspersample)
    except (Error, MemoryError):
        raise
    except Exception as error:  # each codec has its own
        raise Error(f"{path} is not a whole image ({brief(error)}). Copy it again.") from error
    is_jpeg = "JPEG" in page.compression.name  # its decoder gives RGB
    if kind not in ("RGB", "MINISBLACK", "MINISWHITE", "PALETTE") and (kind, is_jpeg) != (
        "YCBCR",
        True,
    ):
        raise Error(f"{path} holds {kind} samples. Save it as RGB or grey.")
    pixels = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
    if kind == "MINISWHITE":
        pixels = pixels.dtype.type(white_level(pixels.dtype)) - pixels
    pixels = pixels.swapaxes(0, 1) if turn > 4 else pixels
    return pixels[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def _channels_last(path: Path, pixels: NDArray[Any], axes: str) -> NDArray[Any]:
    others = [axis for axis in axes if axis not in "YX"]
    pixels = np.moveaxis(pixels, [axes.index("Y"), axes.index("X")], [0, 1])
    if len(others) > 1 or (others and (others[0] not in "SC" or pixels.shape[2] > 4)):
        raise Error(
            f"{path} holds a stack of images ({axes}). Save each view as a file of its own."
        )
    return np.atleast_3d(pixels)


def _full_range(pixels: NDArray[Any], bits: int) -> NDArray[Any]:
    if pixels.dtype.kind not in "ub" or bits == 8 * pixels.itemsize:
        return pixels
    return from_unit(
        pixels / np.float32(2**bits - 1), np.dtype(np.uint8 if bits < 8 else np.uint16)
    )


def write_floats(path: Path, image: NDArray[Any]) -> None:
    import tifffile

    tifffile.imwrite(path, np.asarray(image, np.float32))


def tiff_facts(stream: BinaryIO) -> FileFacts:
    import tifffile

    with tifffile.TiffFile(stream) as file:
        page: Any = file.series[0].keyframe
        is_packed = page.bitspersample not in (8, 16, 32, 64) and page.photometric.name != "PALETTE"
        return FileFacts(page.bitspersample if is_packed else None, page.iccprofile)


def write_with_profile(path: Path, image: NDArray[Any], profile: bytes) -> None:
    import tifffile

    is_grey = image.shape[2:] != (3,)
    pixels = image.reshape(image.shape[:2]) if is_grey else image
    kind = "minisblack" if is_grey else "rgb"
    tifffile.imwrite(path, pixels, photometric=kind, compression="zlib", iccprofile=profile)
