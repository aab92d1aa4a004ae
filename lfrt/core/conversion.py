"""One camera's buffer to plain pixels, on the host. `kernels/cuda/input.cu` does the same."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.colour import store

if TYPE_CHECKING:
    from lfrt.core.rig import Rig

SHADING_TERMS = 5
STRIP_PIXELS = 2**20
FILTER_REACH = 8  # rows: of the demosaicing and the resampling together, and rounding


class Curve(NamedTuple):
    """A value becomes white · gain · exp(shading at its place) · (value / white)^exponent."""

    gains: NDArray[np.float32] = np.ones(3, np.float32)  # for each channel
    exponent: float = 1
    shading: NDArray[np.float32] = np.zeros(SHADING_TERMS, np.float32)  # of `shading_terms`


class RawFrame(NamedTuple):
    """One camera's buffer, and all that turns it into the pixels that the rest of a frame reads."""

    planes: list[Array]  # 2-D. Chroma may be half the size, and a Bayer mosaic is one plane.
    matrix: NDArray[np.float32]  # 3x4 with the offset last, to the result's channels
    bayer: int  # an index of BAYER_ORDERS, or -1
    white: float  # integers saturate here
    curve: Curve = Curve()
    rig: "Rig | None" = None  # if it moves the pixels
    camera: int = 0  # of that rig


def shading_terms(x: NDArray[Any], y: NDArray[Any], size: tuple[int, int]) -> list[NDArray[Any]]:
    """At these pixels, which are measured from the centre in halves of the frame's diagonal."""
    radius = float(np.hypot(*size)) / 2
    across, down = (x - (size[1] - 1) / 2) / radius, (y - (size[0] - 1) / 2) / radius
    return [across, down, across**2, down**2, (across**2 + down**2) ** 2]


def convert(raw: RawFrame, target: NDArray[Any]) -> None:
    """`target` is (H, W, C). It works in strips, so that a large frame takes no more memory."""
    height, width, _ = target.shape
    step = max(1, STRIP_PIXELS // width)
    for top in range(0, height, step):
        rows = np.arange(top, min(height, top + step))
        pixels = _curved(_moved(raw, rows, (height, width)), raw, target.shape[2])
        if raw.curve.shading.any():
            places = np.arange(width, dtype=np.float32), rows.astype(np.float32)[:, None]
            terms = zip(raw.curve.shading, shading_terms(*places, (height, width)), strict=True)
            pixels *= np.exp(sum(weight * term for weight, term in terms))[..., None]
        store(pixels, target[top : top + step], raw.white)


def _moved(raw: RawFrame, rows: NDArray[Any], size: tuple[int, int]) -> NDArray[np.float32]:
    """These rows of the corrected frame, as (rows, W, planes)."""
    places = raw.rig.places(raw.camera, rows) if raw.rig else None
    read = (rows if places is None else places[1]).clip(0, size[0] - 1)
    # Chroma and Bayer's pattern repeat after two rows, so what is read starts on an even row.
    first = max(0, int(read.min()) - FILTER_REACH) // 2 * 2
    end = min(size[0], (int(read.max()) + FILTER_REACH) // 2 * 2)
    pixels = _unpacked(raw, first, end, size)
    if places is None:
        return pixels[rows[0] - first : rows[-1] + 1 - first]
    return resampled(pixels, places[0], places[1] - np.float32(first))


def resampled(pixels: NDArray[np.float32], x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.float32]:
    """A Lanczos filter keeps them sharp: sharp scenes lose 0.4 dB more to a bicubic one."""
    import cv2  # slow to import, and a plain frame does not need it

    moved = cv2.remap(pixels, x, y, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(moved, np.float32).reshape(*x.shape, *pixels.shape[2:])


def _unpacked(raw: RawFrame, first: int, end: int, size: tuple[int, int]) -> NDArray[np.float32]:
    """Those rows of the buffer, with every plane at full size."""
    import cv2

    planes: list[Any] = []
    for plane in raw.planes:
        step = 1 if plane.shape[0] == size[0] else 2
        part: Any = np.ascontiguousarray(plane[first // step : -(-end // step)], np.float32)
        if part.shape != (end - first, size[1]):
            part = cv2.resize(part, (size[1], end - first), interpolation=cv2.INTER_NEAREST)
        planes.append(part)
    return np.atleast_3d(cv2.merge(_demosaiced(planes[0], raw.bayer) if raw.bayer >= 0 else planes))


def _curved(pixels: NDArray[np.float32], raw: RawFrame, channels: int) -> NDArray[np.float32]:
    import cv2

    matrix = raw.matrix[:channels, [*range(channels), 3]]
    gains, exponent, _ = raw.curve
    if exponent == 1:
        return np.atleast_3d(cv2.transform(pixels, matrix * gains[:channels, None]))
    shares = np.maximum(cv2.transform(pixels, matrix / np.float32(raw.white)), 0)
    scaling = np.diag(raw.white * gains[:channels])
    return np.atleast_3d(cv2.transform(shares ** np.float32(exponent), scaling))


def _demosaiced(mosaic: NDArray[Any], order: int) -> list[NDArray[Any]]:
    """Malvar, He and Cutler's linear filters, each given as one quarter of its 5x5 taps."""
    import cv2

    def filtered(quarter: list[list[float]]) -> NDArray[Any]:
        return cv2.filter2D(
            mosaic, -1, np.pad(np.array(quarter, np.float32), (0, 2), "reflect") / 8
        )

    green = filtered([[0, 0, -1], [0, 0, 2], [-1, 2, 4]])
    across = filtered([[0, 0, 0.5], [0, -1, 0], [-1, 4, 5]])
    down = filtered([[0, 0, -1], [0, -1, 4], [0.5, 0, 5]])
    opposite = filtered([[0, 0, -1.5], [0, 2, 0], [-1.5, 0, 6]])
    red, blue = np.empty((2, *mosaic.shape), np.float32)
    for site, made in enumerate(
        [(mosaic, opposite), (across, down), (down, across), (opposite, mosaic)]
    ):
        at = np.s_[(site ^ order) // 2 :: 2, (site ^ order) % 2 :: 2]
        red[at] = made[0][at]
        blue[at] = made[1][at]
        if site in (1, 2):
            green[at] = mosaic[at]
    return [red, green, blue]
