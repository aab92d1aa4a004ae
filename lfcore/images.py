"""Single image files, as (H, W, C) arrays in RGB or grey with their stored depth."""

import io
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lfcore.errors import Error, brief

SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".jpg", ".jpeg", ".webp", ".ppm", ".pgm")
PNG_SIGNATURE = b"\x89PNG"


def read_image(path: Path) -> NDArray[Any]:
    """OpenCV decodes, because Pillow would cut 16-bit colour to 8 bits. Alpha is dropped."""
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        data = path.read_bytes()
        if data.startswith(PNG_SIGNATURE):
            Image.open(io.BytesIO(data)).verify()  # libpng would print its own complaint
        image = cv2.imdecode(
            np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
        )
        if image is None:
            raise OSError("it does not decode")
    except (OSError, SyntaxError, cv2.error, Image.DecompressionBombError) as error:
        raise Error(f"{path} is not a whole image ({brief(error)}). Copy it again.") from error
    finally:
        cv2.utils.logging.setLogLevel(level)
    return image[..., None] if image.ndim == 2 else image[..., 2::-1]


def write_png(path: Path, image: NDArray[Any]) -> None:
    _, encoded = cv2.imencode(".png", image[..., ::-1] if image.ndim == 3 else image)
    path.write_bytes(encoded.tobytes())
