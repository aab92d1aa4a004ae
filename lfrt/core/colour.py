"""BT.601 studio-range YCbCr, as MATLAB and the light-field papers compute it.

RGB is in [0, 1]; black has luma 16/255 and white 235/255.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error

CONVENTION = "bt601-studio"

RGB_TO_YCBCR = (
    np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112.0], [112.0, -93.786, -18.214]])
    / 255
)
YCBCR_OFFSET = np.array([16.0, 128.0, 128.0]) / 255
DEPTHS = (8, 10, 12, 14, 16)
FLOAT_OVERSHOOT = 16  # past this, floats are surely not on the scale of 0 to 1
LARGEST_HALF = float(np.finfo(np.float16).max)
PIXEL_DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float16", "float32")))


def white_level(dtype: np.dtype[Any], bits: int | None = None) -> float:
    """The stored value that means 1.0. With `bits`, floats are on that integer scale too."""
    if bits is None:
        return float(np.iinfo(dtype).max) if dtype.kind == "u" else 1.0
    if dtype.kind == "u" and bits > 8 * dtype.itemsize:
        raise Error(f"{dtype} pixels cannot have {bits} bits. State their true depth, or none.")
    return 2.0**bits - 1


def check_bits(bits: object) -> None:
    if bits not in (None, *range(1, 17)):
        raise Error(f"`bits` is a depth of 1 to 16, such as 10, and not {bits!r}.")


def to_unit(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Stored pixels as float32 with white at 1."""
    return pixels.astype(np.float32) / np.float32(white_level(pixels.dtype))


def from_unit(pixels: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The inverse of `to_unit`. Integers round and saturate; floats may overshoot."""
    if dtype.kind == "u":
        white = white_level(dtype)
        pixels = np.rint(np.clip(pixels * white, 0, white))
    return pixels.astype(dtype)


def ycbcr(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """(..., 3) RGB or (..., 1) grey pixels to (..., 3)."""
    rgb = np.broadcast_to(to_unit(pixels), (*pixels.shape[:-1], 3))
    return np.asarray(rgb @ RGB_TO_YCBCR.T.astype(np.float32) + YCBCR_OFFSET, np.float32)


def rgb_of(planes: NDArray[Any]) -> NDArray[np.float32]:
    """The inverse of `ycbcr`, with white at 1."""
    return np.asarray((planes - YCBCR_OFFSET) @ np.linalg.inv(RGB_TO_YCBCR).T, np.float32)


def luma(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """(..., 3) RGB or (..., 1) grey pixels to (...) luma. Grey counts as R = G = B."""
    weights = RGB_TO_YCBCR[0] if pixels.shape[-1] == 3 else RGB_TO_YCBCR[0].sum(keepdims=True)
    result: NDArray[np.float32] = to_unit(pixels) @ weights.astype(np.float32)
    result += np.float32(YCBCR_OFFSET[0])
    return result


def store(values: NDArray[np.float32], target: NDArray[Any], white: float = 0) -> None:
    """Integers round and saturate at `white`, and float16 at its largest. `values` is spent."""
    if target.dtype.kind == "u":
        np.rint(values.clip(0, white, out=values), out=values)
    elif target.dtype == np.float16:
        values.clip(-LARGEST_HALF, LARGEST_HALF, out=values)
    np.copyto(target, values, "unsafe")
