"""Camera buffers as they come, seen as strided planes with the colour matrix that they need."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error

BAYER_ORDERS = ("rggb", "grbg", "gbrg", "bggr")  # red is at row index // 2, and column index % 2
SHAPES = {
    "nv12": "(H·3/2, W)",
    "i420": "(H·3/2, W) with no gap between rows",
    "yuyv": "(H, W, 2) or (H, W·2)",
    "uyvy": "(H, W, 2) or (H, W·2)",
    "bgra": "(H, W, 4)",
    "rgba": "(H, W, 4)",
    **dict.fromkeys(BAYER_ORDERS, "(H, W)"),
}
YUV = ("nv12", "i420", "yuyv", "uyvy")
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
        return height * 3 // 2 if self.name in ("nv12", "i420") else height, width, *samples

    def planes(self, buffer: Any) -> list[Any]:
        """Views into a NumPy or GPU array: Y, U and V, or R, G and B, or the Bayer mosaic."""
        buffer = buffer[..., 0] if buffer.shape[2:] == (1,) else buffer
        (rows, columns), pixel = (*buffer.shape, 0, 0)[:2], buffer.shape[2:]
        height, first = rows * 2 // 3, int(self.name == "uyvy")
        is_planar = not pixel and rows % 3 == columns % 2 == 0
        if not rows * columns:
            pass
        elif self.name == "nv12" and is_planar:
            return [buffer[:height], buffer[height:, ::2], buffer[height:, 1::2]]
        elif self.name == "i420" and is_planar and buffer.strides[0] == columns * buffer.strides[1]:
            chroma = buffer[height:].reshape(2, height // 2, columns // 2)
            return [buffer[:height], chroma[0], chroma[1]]
        elif self.name in ("yuyv", "uyvy") and pixel == (2,) and columns % 2 == 0:
            return [buffer[..., first], buffer[:, ::2, 1 - first], buffer[:, 1::2, 1 - first]]
        elif self.name in ("yuyv", "uyvy") and not pixel and columns % 4 == 0:
            return [buffer[:, first::2], buffer[:, 1 - first :: 4], buffer[:, 3 - first :: 4]]
        elif self.name in ("bgra", "rgba") and pixel == (4,):
            return [buffer[..., self.name.index(colour)] for colour in "rgb"]
        elif self.bayer >= 0 and not pixel and min(rows, columns) >= 4:
            return [buffer]
        raise Error(
            f"Got shape {buffer.shape}. A {self.name} buffer is {SHAPES[self.name]}, with even "
            "sides."
        )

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
