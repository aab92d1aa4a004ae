"""Single image files, as (H, W, C) arrays in RGB or grey with their stored depth."""

import io
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from lfrt.core.colour import from_unit, white_level
from lfrt.core.encoding import Encoding, FileFacts
from lfrt.core.errors import Error, brief
from lfrt.core.io.tiff import read_tiff, tiff_facts, write_with_profile
from lfrt.core.limits import MAX_IMAGE_PIXELS, check_bytes

SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg", ".webp", ".ppm", ".pgm", ".pnm")
SIXTEEN_BIT = (".png", ".tif", ".tiff", ".ppm", ".pgm", ".pnm")
TAKE_A_PROFILE = (".png", ".tif", ".tiff", ".jpg", ".jpeg", ".webp")
HEADER_BYTES = 2**16
PNG_SIGNATURE = b"\x89PNG"
PROFILED: dict[bytes, Any] = {
    PNG_SIGNATURE: PngImageFile,
    b"\xff\xd8\xff": JpegImageFile,
    b"RIFF": WebPImageFile,
}
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\n]*\n)+(\d+)){3}")


def read_image(path: Path) -> NDArray[Any]:
    return decode_image(path, None)


def decode_image(path: Path, data: bytes | None) -> NDArray[Any]:
    """Of that part of the file, or all of it. Alpha is dropped.

    OpenCV decodes, because Pillow would cut 16-bit colour to 8 bits.
    """
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        check_bytes(path, path.stat().st_size)
        data = path.read_bytes() if data is None else data
        if data.startswith(TIFF_SIGNATURES):
            return read_tiff(path, data)
        if data.startswith(PNG_SIGNATURE):
            PngImageFile(io.BytesIO(data)).verify()  # libpng would print its own complaint
        image = cv2.imdecode(
            np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        )
        if image is None:
            raise OSError("it does not decode")
    except (OSError, SyntaxError, ValueError, IndexError, MemoryError, cv2.error) as error:
        if isinstance(error, MemoryError) or getattr(error, "code", 0) == cv2.Error.StsNoMem:
            raise Error(f"{path} does not fit in this machine's memory. Crop it.") from error
        if "CV_IO_MAX_IMAGE" in str(error):  # from the header, before any allocation
            raise Error(
                f"{path} is past the limit of {MAX_IMAGE_PIXELS:,} pixels. Crop it."
            ) from error
        raise Error(f"{path} is not a whole image ({brief(error)}). Copy it again.") from error
    finally:
        cv2.utils.logging.setLogLevel(level)
    if header := PNM_HEADER.match(data):
        white = int(header[2])
        full = white_level(image.dtype)
        # OpenCV applies the stated white only to 8-bit text files.
        if white != full and (header[1] in b"56" or full > 255):
            image = from_unit(image / np.float32(white), image.dtype)
    return image[..., None] if image.ndim == 2 else image[..., 2::-1]


def image_facts(path: Path) -> FileFacts:
    """From the header of a file that `read_image` has read."""
    with path.open("rb") as stream:
        start = stream.read(HEADER_BYTES)
        stream.seek(0)
        if start.startswith(TIFF_SIGNATURES):
            return tiff_facts(stream)
        if header := PNM_HEADER.match(start):
            white = int(header[2])
            return FileFacts(None if white in (255, 65535) else white.bit_length())
        # Not `Image.open`, which refuses as many pixels as a MacPI may have.
        kinds = [kind for signature, kind in PROFILED.items() if start.startswith(signature)]
        profile = kinds[0](stream).info.get("icc_profile") if kinds else None
    significant = start.partition(b"IDAT")[0].partition(b"sBIT")[2][:1]
    is_scaled = start.startswith(PNG_SIGNATURE) and significant and significant[0] < start[24]
    return FileFacts(significant[0] if is_scaled else None, profile or None)


def write_image(path: Path, image: NDArray[Any], encoding: Encoding = Encoding()) -> None:
    """Integers keep their values, and floats take the format's deepest integers."""
    suffix = path.suffix.lower()
    deepest = np.dtype(np.uint16 if suffix in SIXTEEN_BIT else np.uint8)
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise Error(f"{path.name} holds NaN or infinity, which an image cannot. Write a .npy.")
    profile = encoding.profile
    if profile and suffix not in TAKE_A_PROFILE:
        image = encoding.as_srgb_bytes(image)
        profile = None
    elif image.dtype.kind == "f":
        image = from_unit(encoding.to_unit(image), deepest)
    if image.itemsize > deepest.itemsize:
        raise Error(f"A {suffix} file holds only 8 bits. Write 16-bit pixels as png or tif.")
    if profile and suffix.startswith(".tif"):
        write_with_profile(path, image, profile)
        return
    try:
        ordered = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.shape[2:] == (3,) else image
        if profile:
            attached = [cv2.IMAGE_METADATA_ICCP], [np.frombuffer(profile, np.uint8)]
            done, encoded = cv2.imencodeWithMetadata(suffix, ordered, *attached)
        else:
            done, encoded = cv2.imencode(suffix, ordered)
    except cv2.error:
        done = False
    if not done:
        raise Error(f"A {suffix} file cannot hold an image of shape {image.shape}. Use png or tif.")
    path.write_bytes(encoded.tobytes())


def write_picture(path: Path, picture: NDArray[Any], encoding: Encoding) -> None:
    """One that is meant to be looked at, and so fills its file's range."""
    if picture.dtype == np.uint16 or encoding.bits:
        picture = encoding.to_unit(picture)
    write_image(path, picture, Encoding(profile=encoding.profile))
