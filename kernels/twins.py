"""The NumPy twin of each kernel: what a CPU back end runs, and what the CUDA source must match."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core import conversion
from lfrt.core.colour import store
from lfrt.core.conversion import RawFrame
from lfrt.core.encoding import HIGHLIGHTS
from lfrt.core.resizing import enlarging_taps
from lfrt.core.threads import for_each
from lfrt.kernels.pixels import OCTAVES, Frame, Scale, sampling_step

STRIP_PIXELS = 16384  # keeps a strip's temporaries in the cache
SHRUNK_ROWS = 32


def copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    target[...] = source


def add(source: NDArray[Any], target: NDArray[Any]) -> None:
    target += source


def fill(target: NDArray[Any], value: float) -> None:
    target[...] = value


def shuffle(planes: NDArray[Any], image: NDArray[Any]) -> None:
    """Planes (N, U, V, H, W, C) into a macro-pixel image (N, H, U, W, V, C)."""
    for column in range(planes.shape[2]):  # NumPy copies a long strided row faster than a short one
        _pixels(image)[:, :, :, :, column] = _pixels(planes)[:, :, column].transpose(0, 2, 1, 3)


def unshuffle(image: NDArray[Any], planes: NDArray[Any]) -> None:
    _pixels(planes)[...] = _pixels(image).transpose(0, 2, 4, 1, 3)


def _pixels(array: NDArray[Any]) -> NDArray[Any]:
    """Each pixel's channels as one element."""
    if array.shape[-1] == 1:
        return array[..., 0]
    return array.view(f"V{array.shape[-1] * array.itemsize}")[..., 0]


def measured_scale(frame: Frame) -> Scale:
    step = sampling_step(*frame.cameras[0].shape[:2])
    levels = np.stack([camera[::step, ::step].max(2) for camera in frame.cameras])
    levels = levels[levels > 0].astype(np.float32)
    octave = 0
    if levels.size:
        rank = int(levels.size * HIGHLIGHTS)
        with np.errstate(all="ignore"):
            below_white = np.float32(frame.colour.white) / -np.partition(-levels, rank)[rank]
            octave = int(np.clip(np.floor(np.log2(below_white)), -OCTAVES // 2, OCTAVES // 2 - 1))
    peak = max(0.0, *(float(camera.max()) for camera in frame.cameras))
    return frame.colour.scale_for(octave, peak)


def measure_scale(frame: Frame, histogram: NDArray[Any]) -> None:
    frame.scale[...] = measured_scale(frame)


def convert(raw: RawFrame, target: NDArray[Any], *only_for_a_gpu: object) -> None:
    conversion.convert(raw, target)


def shrink(camera: NDArray[Any], target: NDArray[Any], zoom: int) -> None:
    """Each pixel becomes the mean of zoom x zoom. Past the frame, its edge repeats."""
    import cv2  # slow to import, and a usual frame does not need it

    width = target.shape[1]

    def shrink_strip(top: int) -> None:
        strip = target[top : top + SHRUNK_ROWS]
        source = camera[top * zoom : (top + len(strip)) * zoom]
        missing = np.multiply(strip.shape[:2], zoom) - source.shape[:2]
        padded = np.pad(source, [(0, missing[0]), (0, missing[1]), (0, 0)], "edge")
        usable = padded.astype(np.float32) if padded.dtype == np.float16 else padded
        shrunk = cv2.resize(usable, (width, len(strip)), interpolation=cv2.INTER_AREA)
        strip[...] = shrunk.reshape(strip.shape)

    for_each(shrink_strip, range(0, len(target), SHRUNK_ROWS))


def scale_of(frame: Frame) -> Scale:
    return frame.colour.fixed_scale if frame.scale is None else Scale(*frame.scale.tolist())


def store_pixels(values: NDArray[np.float32], target: NDArray[Any], frame: Frame) -> None:
    """From what the network made of exposed pixels. `values` is spent."""
    (gain, limit, knee) = scale_of(frame)
    white = frame.colour.white
    if knee < math.inf:
        bright = values > knee
        values[bright] = knee + white * np.expm1((values[bright] - knee) / white)
    if gain != 1:
        values *= 1 / gain
    if knee < math.inf:
        np.minimum(values, limit, out=values)
    store(values, target, limit)


def gather(frame: Frame, planes: NDArray[Any], non_finite: NDArray[Any]) -> None:
    """Fill planes (camera, 1 or 3, y, x) with luma or YCbCr. Past the frame, its edge repeats."""
    _, count, rows, columns = planes.shape
    for camera, target in zip(frame.cameras, planes, strict=True):
        window = camera[frame.top : frame.top + rows, frame.left : frame.left + columns]
        height, width = window.shape[:2]
        step = max(1, STRIP_PIXELS // width)
        for y in range(0, height, step):
            strip = window[y : y + step]
            target[:, y : y + len(strip), :width] = _ycbcr(frame, strip)[:count]
        target[:, height:, :width] = target[:, height - 1 : height, :width]
        target[:, :, width:] = target[:, :, width - 1 : width]
        non_finite |= not np.isfinite(target[0]).all()


def scatter(
    frame: Frame,
    planes: NDArray[Any],
    slots: NDArray[Any],
    target: NDArray[Any],
    non_finite: NDArray[Any],
) -> None:
    """Turn planes (view, (1 or 3)·scale², y, x) into the pixels (slot, y·scale, x·scale, C)."""
    rows, columns = planes.shape[2:]
    scale = target.shape[1] // rows
    step = max(1, STRIP_PIXELS // (columns * scale * scale))
    for y in range(0, rows, step):
        strip = target[:, y * scale : (y + step) * scale]
        part = frame._replace(top=frame.top + y)
        non_finite |= not _scatter_strip(part, planes[:, :, y : y + step], slots, strip, scale)


def _scatter_strip(
    frame: Frame, planes: NDArray[Any], slots: NDArray[Any], target: NDArray[Any], scale: int
) -> bool:
    rows, columns = planes.shape[2:]
    count = planes.shape[1] // scale**2
    channels = frame.colour.channels
    window = np.s_[frame.top : frame.top + rows, frame.left : frame.left + columns]
    chroma = _chroma(frame, rows, columns, scale) if count < channels else None
    ycbcr = np.zeros((4, rows * scale * columns * scale), np.float32)
    ycbcr[3] = 1  # the offsets ride in the matrix product
    as_planes = ycbcr[:count].reshape(count, rows, scale, columns, scale).transpose(0, 2, 4, 1, 3)
    finite = True
    to_pixels = frame.colour.to_pixels[:channels].T
    for (weights, cameras, source, captured), view in zip(slots.tolist(), target, strict=True):
        if captured >= 0:
            view[...] = frame.cameras[captured][window]
            continue
        as_planes[...] = planes[source].reshape(as_planes.shape)
        finite &= bool(np.isfinite(ycbcr[:count]).all())
        if chroma is not None:
            blend = np.bincount(cameras, weights, len(chroma)).astype(np.float32)
            near = slice(*np.flatnonzero(blend)[[0, -1]] + (0, 1))  # one camera of 49, in 4x
            np.dot(blend[near], chroma[near], out=ycbcr[1:3].reshape(-1))
        with np.errstate(invalid="ignore", over="ignore"):
            store_pixels((ycbcr.T @ to_pixels).reshape(view.shape), view, frame)
    return finite


def _ycbcr(frame: Frame, pixels: NDArray[Any]) -> NDArray[Any]:
    """(H, W, C) to (3, H, W)."""
    matrix = frame.colour.to_planes
    channels = frame.colour.channels
    (gain, _, knee) = scale_of(frame)
    white = frame.colour.white
    flat = pixels.astype(np.float32, order="C").reshape(-1, channels)
    with np.errstate(invalid="ignore", over="ignore"):
        if gain != 1:
            flat *= gain
        if knee < math.inf:
            bright = flat > knee
            flat[bright] = knee + white * np.log1p((flat[bright] - knee) / white)
        planes: NDArray[Any] = matrix[:, :channels] @ flat.T
        planes += matrix[:, 3:]
    return planes.reshape(3, *pixels.shape[:2])


def _chroma(frame: Frame, rows: int, columns: int, scale: int) -> NDArray[Any]:
    """Each camera's Cb and Cr at the result's size, flat."""
    if scale == 1:
        window = np.s_[frame.top : frame.top + rows, frame.left : frame.left + columns]
        return np.stack([_ycbcr(frame, camera[window])[1:].ravel() for camera in frame.cameras])
    height, width = frame.cameras[0].shape[:2]
    with_margin = np.ix_(_mirrored(frame.top, rows, height), _mirrored(frame.left, columns, width))
    chroma = np.stack([_ycbcr(frame, camera[with_margin])[1:] for camera in frame.cameras])
    down = _enlarge_last(np.eye(rows + 4, dtype=np.float32), scale).T  # a strip has few rows
    with np.errstate(invalid="ignore"):
        enlarged: NDArray[Any] = down @ _enlarge_last(chroma, scale)
    return enlarged.reshape(len(chroma), -1)


def _mirrored(start: int, count: int, size: int) -> NDArray[Any]:
    """Indices from two before `start` to two past the end, mirrored at the frame's edges."""
    index = np.arange(start - 2, start + count + 2)
    return np.where(index < 0, -1 - index, np.minimum(index, 2 * size - 1 - index)).clip(
        0, size - 1
    )


def _enlarge_last(padded: NDArray[Any], scale: int) -> NDArray[Any]:
    """MATLAB's bicubic enlargement along the last axis, which has two extra pixels at each end."""
    taps = enlarging_taps(scale).T.astype(np.float32)
    shifted = np.stack([padded[..., tap : padded.shape[-1] - 4 + tap] for tap in range(5)])
    enlarged: NDArray[Any] = shifted.reshape(5, -1).T @ taps
    return enlarged.reshape(*padded.shape[:-1], -1)
