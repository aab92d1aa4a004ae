"""Camera buffers as they come, seen as strided planes with the colour matrix that they need."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.kernels.arrays import Array

if TYPE_CHECKING:
    from lfrt.core.rig import Rig

BAYER_ORDERS = ("rggb", "grbg", "gbrg", "bggr")  # red is at row index // 2, and column index % 2
INTERLEAVED_CHROMA = "(H·3/2, W), or a pair of luma (H, W) and chroma (H/2, W) or (H/2, W/2, 2)"
SHAPES = {
    "nv12": INTERLEAVED_CHROMA,
    "nv21": INTERLEAVED_CHROMA,
    "p010": INTERLEAVED_CHROMA,
    "i420": "(H·3/2, W) with no gap between rows, or three planes (H, W), (H/2, W/2), (H/2, W/2)",
    "yuyv": "(H, W, 2) or (H, W·2)",
    "uyvy": "(H, W, 2) or (H, W·2)",
    "bgra": "(H, W, 4)",
    "rgba": "(H, W, 4)",
    **dict.fromkeys(BAYER_ORDERS, "(H, W)"),
}
SEMI_PLANAR = ("nv12", "nv21", "p010")
PLANAR_YUV = (*SEMI_PLANAR, "i420")
PACKED_YUV = ("yuyv", "uyvy")
YUV = (*PLANAR_YUV, *PACKED_YUV)
LUMA_SHARES = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
}  # R, B


class Development(NamedTuple):
    """What turns one camera's planes into the pixels that the rest of a frame reads."""

    planes: list[Any]  # 2-D. Chroma may be half the size, and a Bayer mosaic is one plane.
    matrix: NDArray[np.float32]  # 3x4 with the offset last, to the result's channels
    bayer: int  # an index of BAYER_ORDERS, or -1
    white: float  # integers saturate here


class Correction(NamedTuple):
    """One camera's part of a rig."""

    rig: "Rig"
    camera: int
    # A GPU needs these on the device as well.
    offsets: Any = None  # the camera's two series
    samples: Any = None  # float32 (H, W, 4), for the pixels before they are resampled


@dataclass(frozen=True)
class PixelFormat:
    name: str
    matrix: str = "bt601"
    full_range: bool = False

    def __post_init__(self) -> None:
        if self.name not in SHAPES:
            raise Error(f"There is no pixel format {self.name!r}. Choose from {', '.join(SHAPES)}.")
        if self.matrix not in LUMA_SHARES:
            raise Error(
                f"There is no matrix {self.matrix!r}. Choose from {', '.join(LUMA_SHARES)}."
            )

    @property
    def bayer(self) -> int:
        return BAYER_ORDERS.index(self.name) if self.name in BAYER_ORDERS else -1

    def shape(self, height: int, width: int) -> tuple[int, ...]:
        """Of a buffer that holds a picture of this size."""
        samples = {"yuyv": (2,), "uyvy": (2,), "bgra": (4,), "rgba": (4,)}.get(self.name, ())
        return height * 3 // 2 if self.name in PLANAR_YUV else height, width, *samples

    def planes(self, parts: Sequence[Array]) -> list[Array]:
        """Views of Y, U and V, or R, G and B, or the Bayer mosaic.

        `parts` is one camera's buffer, or its separate planes.
        """
        parts = [part[..., 0] if part.shape[2:] == (1,) else part for part in parts]
        planes = None
        is_alike = len({(type(part), part.dtype) for part in parts}) == 1
        if is_alike and all(part.ndim >= 2 and 0 not in part.shape for part in parts):
            planes = self._in_one_buffer(parts[0]) if len(parts) == 1 else self._separate(parts)
        if planes is None:
            got = " and ".join(f"{part.shape} {part.dtype}" for part in parts)
            raise Error(f"Got {got}. A {self.name} frame is {SHAPES[self.name]}, with even sides.")
        if self.name == "p010" and planes[0].dtype != np.uint16:
            raise Error(f"Got {planes[0].dtype}. View a p010 buffer as uint16.")
        return planes

    def _in_one_buffer(self, buffer: Array) -> list[Array] | None:
        rows, columns = buffer.shape[:2]
        pixel = buffer.shape[2:]
        if self.name in PLANAR_YUV and not pixel and rows % 3 == columns % 2 == 0:
            height = rows * 2 // 3
            if self.name in SEMI_PLANAR:
                return self._separate([buffer[:height], buffer[height:]])
            if buffer.strides[0] == columns * buffer.strides[1]:
                chroma = buffer[height:].reshape(2, height // 2, columns // 2)
                return [buffer[:height], chroma[0], chroma[1]]
        luma = int(self.name == "uyvy")
        if self.name in PACKED_YUV and pixel == (2,) and columns % 2 == 0:
            return [buffer[..., luma], buffer[:, ::2, 1 - luma], buffer[:, 1::2, 1 - luma]]
        if self.name in PACKED_YUV and not pixel and columns % 4 == 0:
            return [buffer[:, luma::2], buffer[:, 1 - luma :: 4], buffer[:, 3 - luma :: 4]]
        if self.name in ("bgra", "rgba") and pixel == (4,):
            return [buffer[..., self.name.index(colour)] for colour in "rgb"]
        if self.bayer >= 0 and not pixel and min(rows, columns) >= 4:
            return [buffer]
        return None

    def _separate(self, parts: Sequence[Array]) -> list[Array] | None:
        luma, *chroma = parts
        if self.name in SEMI_PLANAR and len(chroma) == 1:
            both = chroma[0]
            is_paired = both.shape[2:] == (2,)
            chroma = [both[..., n] if is_paired else both[:, n::2] for n in (0, 1)]
            if self.name == "nv21":
                chroma.reverse()
        elif self.name != "i420" or len(chroma) != 2:
            return None
        fits = all(tuple(2 * side for side in plane.shape) == luma.shape for plane in chroma)
        return [luma, *chroma] if fits and luma.ndim == 2 else None

    def depth(self, dtype: np.dtype[Any], bits: int | None) -> int | None:
        """The bits that a sample's white fills, where that must be known before the matrix."""
        if self.name == "p010":
            if bits not in (None, 10, 16):
                raise Error(f"p010 holds 10 bits, not {bits}. Leave `bits` out.")
            return 16  # its samples lie in the high bits
        if self.name in YUV and dtype == np.uint16 and bits is None:
            raise Error(
                f"{self.name} in uint16 does not say where grey lies. Load the engine with "
                "`bits`: 10 or 12 for samples in the low bits, and 16 for those in the high bits."
            )
        return bits

    def to_rgb(self, white: float) -> NDArray[Any]:
        """3x4, on the scale of the stored values."""
        return (
            _yuv_to_rgb(self.matrix, self.full_range, white) if self.name in YUV else np.eye(3, 4)
        )


@cache
def _yuv_to_rgb(matrix: str, full_range: bool, white: float) -> NDArray[Any]:
    red, blue = LUMA_SHARES[matrix]
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = np.stack(
        [luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)]
    )
    step = (white + 1) / 256 if white > 1 else 1 / 255  # one 8-bit level
    spans, black = ([white] * 3, 0) if full_range else (np.array([219, 224, 224]) * step, 16)
    inverse = np.linalg.inv(to_yuv) * white / spans
    return np.column_stack([inverse, -inverse @ (black, 128, 128) * step])
