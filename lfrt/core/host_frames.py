"""A rig's frames on the host, in any form that an engine takes, as plain RGB arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.buffers import PixelFormat
from lfrt.core.colour import PIXEL_DTYPES
from lfrt.core.conversion import convert
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.layouts import to_views

MAX_CHANNELS = 4  # a last axis up to this long is a pixel's, and not a row


def frames_in(
    frames: Any,
    pixel_format: PixelFormat | None = None,
    bits: int | None = None,
    layout: str | None = None,
    channel_order: str = "rgb",
    grid: GridShape | None = None,
) -> list[NDArray[Any]]:
    """Each is (U, V, H, W[, C]). `frames` is one frame, or several."""
    if layout not in (None, "mosaic", "macpi") or channel_order not in ("rgb", "bgr"):
        raise Error("`layout` is 'mosaic' or 'macpi', and `channel_order` is 'rgb' or 'bgr'.")
    try:
        buffers = list(_buffers_in(frames))
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error("The frames are not pictures on the host. Pass NumPy arrays.") from error
    rows, columns = grid = grid or ((2, 2) if layout else _grid_of(frames, len(buffers)))
    if not buffers or (not layout and len(buffers) % (rows * columns)):
        raise Error(
            f"Got {len(buffers)} pictures. Pass frames of {rows * columns}, as "
            f"({rows}, {columns}, H, W, 3)."
        )
    pictures = [_picture(parts, pixel_format, bits, channel_order) for parts in buffers]
    if len({(picture.shape, picture.dtype) for picture in pictures}) > 1:
        raise Error("The pictures differ in size or type. Pass those of one rig.")
    if layout:
        return [to_views(p, "mosaic" if layout == "mosaic" else "macpi", grid) for p in pictures]
    return list(np.reshape(pictures, (-1, *grid, *pictures[0].shape)))


def _grid_of(frames: Any, pictures: int) -> GridShape:
    """An array's own. Otherwise fours are 2x2, and a few others are one row."""
    first = frames[0] if isinstance(frames, list | tuple) and frames else frames
    shape: tuple[int, ...] = getattr(first, "shape", ())
    if len(shape) >= 5 and shape[-1] <= MAX_CHANNELS:
        return shape[-5], shape[-4]
    if isinstance(first, list | tuple) and len(first) == 3 and pictures == 3 * len(frames):
        return (3, 3) if len(frames) == 3 else (1, 3)
    return (1, pictures) if pictures in (2, 3) else (2, 2)


def _is_picture(item: Any) -> bool:
    shape: tuple[int, ...] = getattr(item, "shape", ())
    return len(shape) == 2 or (len(shape) == 3 and shape[2] <= MAX_CHANNELS)


def _buffers_in(frames: Any) -> Iterator[list[NDArray[Any]]]:
    """Each picture's one buffer, or its separate planes."""
    if _is_picture(frames):
        yield [np.asarray(frames)]
        return
    if isinstance(frames, str | bytes):
        raise TypeError
    items = list(frames)
    is_planes = len(items) in (2, 3) and all(map(_is_picture, items))
    if is_planes and len(items[0]) == 2 * len(items[1]):
        yield list(map(np.asarray, items))
        return
    for item in items:
        yield from _buffers_in(item)


def _picture(
    parts: list[NDArray[Any]], pixel_format: PixelFormat | None, bits: int | None, order: str
) -> NDArray[Any]:
    picture = parts[0]
    if picture.dtype not in PIXEL_DTYPES or not picture.size:
        raise Error(f"Got {picture.shape} {picture.dtype}. Pass uint8, uint16 or float32 pixels.")
    if picture.dtype.kind == "f" and not all(np.isfinite(part).all() for part in parts):
        raise Error("The frames hold NaN or infinity. Replace those pixels.")
    if pixel_format:
        raw = pixel_format.raw_frame(pixel_format.planes(parts), bits, is_bgr=False)
        picture = np.empty((*raw.planes[0].shape, 3), picture.dtype)
        convert(raw, picture)
        return picture
    if len(parts) > 1 or picture.shape[2:] not in ((), (1,), (3,)):
        raise Error(f"Got buffers of shape {picture.shape}. Name their `pixel_format`.")
    return picture[..., ::-1] if order == "bgr" and picture.ndim == 3 else picture
