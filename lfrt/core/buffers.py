"""Camera buffers as they come, seen as strided planes with the colour matrix that they need."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.colour import white_level
from lfrt.core.conversion import Curve, RawFrame
from lfrt.core.errors import Error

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


@dataclass(frozen=True)
class PixelFormat:
    name: str
    matrix: str = "bt601"
    full_range: bool = False
    # A Bayer sensor's. Black is a stored value, and the result is (value / white)^(1 / gamma).
    black_level: float = 0
    white_balance: tuple[float, float, float] = (1, 1, 1)
    gamma: float = 1

    @classmethod
    def named(cls, name: str | None, **settings: Any) -> "PixelFormat | None":
        """None for plain pixels. A setting that this format has no use for is an error."""
        name = None if name is None else str(name).lower().removeprefix("bayer_")
        if name is not None and name not in SHAPES:
            raise Error(f"There is no pixel format {name!r}. Choose from {', '.join(SHAPES)}.")
        for setting, value in settings.items():
            formats = YUV if setting in ("matrix", "full_range") else BAYER_ORDERS
            if name not in formats and not np.array_equal(value, getattr(cls, setting)):
                raise Error(
                    f"`{setting}` has no effect unless `pixel_format` is {' or '.join(formats)}. "
                    "Name the format, or leave it out."
                )
        return None if name is None else cls(name, **settings)

    def __post_init__(self) -> None:
        if self.matrix not in LUMA_SHARES:
            raise Error(
                f"There is no matrix {self.matrix!r}. Choose from {', '.join(LUMA_SHARES)}."
            )
        try:
            red, green, blue = self.white_balance
            factors = all(0 < number < math.inf for number in (red, green, blue, self.gamma))
            is_valid = factors and 0 <= self.black_level < math.inf
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise Error(
                "`white_balance` is three positive gains for red, green and blue, `gamma` is a "
                "positive number such as 2.2, and `black_level` is a stored value."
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
        if dtype == np.uint16 and bits is None and (self.black_level or self.gamma != 1):
            raise Error("A black level or a gamma needs white too. Load the engine with `bits`.")
        return bits

    def raw_frame(self, planes: list[Array], bits: int | None, is_bgr: bool) -> RawFrame:
        white = white_level(planes[0].dtype, self.depth(planes[0].dtype, bits))
        matrix = self._to_rgb(white)[:: -1 if is_bgr else 1].astype(np.float32)
        return RawFrame(planes, matrix, self.bayer, white, Curve(exponent=1 / self.gamma))

    def _to_rgb(self, white: float) -> NDArray[Any]:
        """3x4, on the scale of the stored values."""
        if self.name in YUV:
            return _yuv_to_rgb(self.matrix, self.full_range, white)
        if self.black_level >= white:
            raise Error(f"`black_level` is {self.black_level:g}, and white only {white:g}.")
        gains = np.array(self.white_balance) * white / (white - self.black_level)
        return np.column_stack([np.diag(gains), -gains * self.black_level])


def plain_frame(pixels: Array, white: float) -> RawFrame:
    """For (H, W[, C]) pixels that only a rig changes."""
    planes = [pixels[..., c] for c in range(pixels.shape[2])] if pixels.ndim == 3 else [pixels]
    return RawFrame(planes, np.eye(3, 4, dtype=np.float32), -1, white)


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
