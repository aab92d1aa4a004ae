"""One call's arguments, checked and brought to one form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.colour import PIXEL_DTYPES
from lfrt.core.errors import Error
from lfrt.core.limits import MAX_SIDE
from lfrt.kernels.arrays import DeviceArray
from lfrt.kernels.pixels import Colour, Space, colour_for
from lfrt.runtime.bundle.manifest import DISPARITY, Manifest
from lfrt.runtime.interop import Array, empty_like, stream_handle, view_of
from lfrt.runtime.selection import Selection, select_views


@dataclass(frozen=True)
class Product:
    """A result, and how to fill it from a tensor of the last stage."""

    tensor: str
    result: Any  # as the caller gets it
    # Runs of evenly spaced views, (views, H, W, C), with their slots. Usually there is one.
    parts: list[tuple[NDArray[Any], Array]]
    colour: Colour
    scale: int


class Caller(NamedTuple):
    """In a chain, the last result follows the first input."""

    array: Any  # one of their own, whose library the result takes
    on_gpu: bool


@dataclass(frozen=True)
class Request:
    cameras: list[Array]  # each (H, W, C)
    colour: Colour
    selection: Selection
    products: list[Product]
    streams: set[int]  # of the caller: the work follows them, and they then follow it
    asynchronous: bool
    caller: Caller
    relayed_bytes: int  # of an input that the model before made, which is ours and not the caller's

    @property
    def size(self) -> tuple[int, int]:
        return self.cameras[0].shape[0], self.cameras[0].shape[1]

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.cameras[0], DeviceArray)

    def pixel_bytes(self) -> int:
        """Of the input and the results together, for each pixel position."""
        arrays = [*self.cameras, *(part for p in self.products for _, part in p.parts)]
        return sum(array.nbytes for array in arrays) // (self.size[0] * self.size[1])


@dataclass(frozen=True)
class Intake:
    """What an engine accepts."""

    manifest: Manifest
    channel_order: Space
    allocate_on_gpu: Callable[..., Array] | None  # None for a back end on the CPU

    def request(
        self,
        frames: Any,
        select: Any = None,
        out: Any = None,
        stream: Any = None,
        disparity: bool = False,
        *,
        caller: Caller | None = None,
        relayed: bool = False,
    ) -> Request:
        """A `relayed` result is for the next model of a chain, and stays on the device."""
        geometry = self.manifest.geometry
        stream = None if stream is None else stream_handle(stream)
        streams = set() if stream is None else {stream}

        def view(thing: Any) -> Array:
            array, ready = view_of(thing, stream)
            streams.update([ready] if ready else [])
            return array

        model, cameras = self._cameras(frames, view)
        first, relayed_bytes = cameras[0], sum(camera.nbytes for camera in cameras) if caller else 0
        caller, luma = caller or Caller(model, isinstance(first, DeviceArray)), first.ndim == 2
        on_gpu = self.allocate_on_gpu is not None if relayed else caller.on_gpu
        like = caller.array if on_gpu == caller.on_gpu else None
        if disparity and DISPARITY not in self.manifest.tensors:
            raise Error(f"{self.manifest.name} makes no disparity map. Use the `guided` model.")
        space = "luma" if luma else "grey" if first.shape[2] == 1 else self.channel_order
        colour = colour_for(space, first.dtype)
        raw = luma and first.dtype.kind == "f"
        selection = select_views(geometry, select, raw=raw, every=disparity)

        def product(tensor: str, given: Any, pixel: Sequence[int], dtype: np.dtype[Any]) -> Product:
            is_map = tensor == DISPARITY
            scale = 1 if is_map else geometry.scale
            shape = (*selection.shape, first.shape[0] * scale, first.shape[1] * scale, *pixel)
            allocate = self.allocate_on_gpu if on_gpu and self.allocate_on_gpu else np.empty
            result = empty_like(like, shape, dtype, allocate) if given is None else given
            array = view(result)
            if given is not None:
                _check_out(given, array, shape, dtype, on_gpu, cameras)
            slots = selection.slots.copy()
            if is_map:
                slots["captured"] = -1
            parts = _parts(slots, array if pixel else array[..., None])
            return Product(
                tensor, result, parts, colour_for("luma", dtype) if is_map else colour, scale
            )

        outs = out if disparity and isinstance(out, tuple) and len(out) == 2 else (out, None)
        products = [product(self.manifest.result, outs[0], first.shape[2:], first.dtype)]
        if disparity:
            products.append(product(DISPARITY, outs[1], (), np.dtype(np.float32)))
        cameras = [camera[..., None] if luma else camera for camera in cameras]
        asynchronous = caller.on_gpu and stream is not None
        return Request(
            cameras, colour, selection, products, streams, asynchronous, caller, relayed_bytes
        )

    def _cameras(self, frames: Any, view: Callable[[Any], Array]) -> tuple[Any, list[Array]]:
        """One of the caller's own arrays, and each camera's pixels in row-major order."""
        side = self.manifest.geometry.views_in
        takes = f"{self.manifest.name} takes {side}x{side}"
        if isinstance(frames, list | tuple):
            if len(frames) == side and all(isinstance(row, list | tuple) for row in frames):
                frames = [frame for row in frames for frame in row]
            if len(frames) != side * side:
                raise Error(f"Got {len(frames)} frames, but {takes}. Pass them row by row.")
            model, cameras = frames[0], [view(frame) for frame in frames]
        else:
            model, whole = frames, view(frames)
            if whole.ndim not in (4, 5):
                raise Error(f"Got shape {whole.shape}. Pass (U, V, H, W, C), or (U, V, H, W) luma.")
            if whole.shape[:2] != (side, side):
                raise Error(
                    f"Got {whole.shape[0]}x{whole.shape[1]} views, but {takes}. Pass those of the "
                    f"cameras, as ({side}, {side}, H, W, C): views[::6, ::6] are a 7x7's corners."
                )
            cameras = [whole[u, v] for u, v in np.ndindex(side, side)]
        _check_cameras(cameras)
        if isinstance(cameras[0], DeviceArray) and self.allocate_on_gpu is None:
            raise Error(
                "The frames are on a GPU, but this engine runs on the CPU. "
                "Load it with device='cuda', or copy them to the host."
            )
        return model, cameras


def _describe(array: Array) -> str:
    return (
        f"{array.shape} {array.dtype} on the {'GPU' if isinstance(array, DeviceArray) else 'host'}"
    )


def _check_cameras(cameras: list[Array]) -> None:
    first = cameras[0]
    if first.dtype not in PIXEL_DTYPES:
        raise Error(f"Got {first.dtype} pixels. Convert them to uint8, uint16, float16 or float32.")
    for index, camera in enumerate(cameras):
        if (type(camera), camera.shape, camera.dtype) != (type(first), first.shape, first.dtype):
            raise Error(
                f"Frame {index} is {_describe(camera)}, but frame 0 is {_describe(first)}. "
                "Every camera must deliver the same."
            )
        _check_alignment(camera)
    if first.ndim < 2 or first.shape[2:] not in ((), (1,), (3,)):
        raise Error(
            f"Each view has shape {first.shape}. Pass (H, W, 3) colour, (H, W, 1) grey or (H, W) "
            "luma; drop alpha with [..., :3]."
        )
    if not all(0 < side <= MAX_SIDE for side in first.shape[:2]):
        raise Error(f"Each view has shape {first.shape}. Its sides must be 1 to {MAX_SIDE} pixels.")


def _check_alignment(array: Array) -> None:
    size = array.dtype.itemsize
    if isinstance(array, DeviceArray) and any(n % size for n in (array.pointer, *array.strides)):
        raise Error(f"The GPU array's address or pitch is not a multiple of {size} bytes. Copy it.")


def _check_out(
    given: Any,
    out: Array,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    on_gpu: bool,
    cameras: list[Array],
) -> None:
    if (isinstance(out, DeviceArray), out.shape, out.dtype) != (on_gpu, shape, dtype):
        raise Error(f"`out` is {_describe(out)}. Make it {shape} {dtype}, where the input is.")
    _check_alignment(out)
    repeats = any(n > 1 and not stride for n, stride in zip(out.shape, out.strides, strict=True))
    locked = isinstance(out, np.ndarray) and not out.flags.writeable
    if repeats or locked or isinstance(given, list | tuple):
        raise Error("`out` cannot be written in place. Pass a writable array.")
    if any(_overlap(out, camera) for camera in cameras):
        raise Error("`out` shares memory with the input. Pass a separate buffer.")


def _overlap(first: Any, second: Any) -> bool:
    overlaps = DeviceArray.overlaps if isinstance(first, DeviceArray) else np.shares_memory
    return type(first) is type(second) and bool(overlaps(first, second))


def _parts(slots: NDArray[Any], array: Array) -> list[tuple[NDArray[Any], Array]]:
    if array.ndim == 4:
        return [(slots, array)]
    if array.strides[0] == array.shape[1] * array.strides[1]:
        return [(slots, array.reshape(-1, *array.shape[2:]))]
    return [(row, array[u]) for u, row in enumerate(slots.reshape(array.shape[:2]))]
