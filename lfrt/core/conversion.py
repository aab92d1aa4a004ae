"""One camera's buffer to plain pixels, on the host. `kernels/cuda/input.cu` does the same."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.colour import store

if TYPE_CHECKING:
    from lfrt.core.rig import Rig

SHADING_TERMS = 5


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
    """`target` is (H, W, C)."""
    import cv2  # slow to import, and a plain frame does not need it

    height, width, channels = target.shape
    planes: list[Any] = [np.ascontiguousarray(plane, np.float32) for plane in raw.planes]
    if raw.bayer >= 0:
        planes = _demosaiced(planes[0], raw.bayer)
    for index, plane in enumerate(planes):
        if plane.shape != (height, width):
            planes[index] = cv2.resize(plane, (width, height), interpolation=cv2.INTER_NEAREST)
    pixels: Any = cv2.merge(planes)
    if raw.rig:
        pixels = raw.rig.moved(raw.camera, pixels)
    matrix = raw.matrix[:channels, [*range(channels), 3]]
    gains, exponent, shading = raw.curve
    if exponent == 1:
        pixels = cv2.transform(pixels, matrix * gains[:channels, None])
    else:
        pixels = np.maximum(cv2.transform(pixels, matrix / np.float32(raw.white)), 0)
        pixels = cv2.transform(
            pixels ** np.float32(exponent), np.diag(raw.white * gains[:channels])
        )
    pixels = pixels.reshape(target.shape)
    if shading.any():
        rows, columns = (np.arange(side, dtype=np.float32) for side in (height, width))
        terms = shading_terms(columns, rows[:, None], (height, width))
        pixels *= np.exp(sum(s * term for s, term in zip(shading, terms, strict=True)))[..., None]
    store(pixels, target, raw.white)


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
