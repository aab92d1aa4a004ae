"""One call's arguments, checked and brought to one form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.kernels.arrays import Array, DeviceArray
from lfrt.kernels.buffers import Development
from lfrt.kernels.pixels import Colour, Space, adapting_colour, colour_for
from lfrt.model import Port
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.frames import (
    PLAIN,
    FrameFormat,
    cameras_of,
    check_alignment,
    describe,
    developments,
)
from lfrt.runtime.interop import empty_like, stream_handle, view_of
from lfrt.runtime.selection import Selection, select_views


@dataclass(frozen=True)
class Output:
    """A result, and how to fill it from a tensor of the last stage."""

    tensor: str
    result: Any  # as the caller gets it
    # Runs of evenly spaced views, (views, H, W, C), with their slots. Usually there is one.
    parts: list[tuple[NDArray[Any], Array]]
    colour: Colour
    scale: int
    is_picture: bool


class Caller(NamedTuple):
    """In a chain, the last result follows the first input."""

    array: Any  # one of their own, whose library the result takes
    on_gpu: bool


@dataclass(frozen=True)
class Call:
    """The arguments of `Engine.__call__`, and a few that only lfrt sets."""

    select: Any = None
    out: Any = None
    stream: Any = None
    outputs: Sequence[str] = ()  # beside the result
    images: Mapping[str, Any] = field(default_factory=dict)
    caller: Caller | None = None  # set when the frames come from the model before, in a chain
    relayed: bool = False  # the result is for the next model, and stays on the device
    raw: bool = False  # the frames are the network's own planes, and so are the results
    graph: int | None = None  # this one of the bundle's graphs, whatever the frame's size


@dataclass(frozen=True)
class Request:
    cameras: list[Array]  # each (H, W, C)
    colour: Colour
    selection: Selection
    outputs: list[Output]
    streams: set[int]  # of the caller: the work follows them, and they then follow it
    asynchronous: bool
    caller: Caller
    relayed_bytes: (
        int  # of cameras' pixels that lfrt made, and that so count toward its memory limit
    )
    graph: int | None
    raws: list[Development]  # if the cameras' pixels must first be made from these, as stored
    rig: Any

    @property
    def size(self) -> tuple[int, int]:
        return self.cameras[0].shape[0], self.cameras[0].shape[1]

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.cameras[0], DeviceArray)

    def copied(self) -> "Request":
        """With its own copy of a frame on the host, so that the caller may reuse theirs."""
        if self.raws:
            return replace(
                self,
                raws=[raw._replace(planes=list(map(np.array, raw.planes))) for raw in self.raws],
            )
        return replace(self, cameras=list(map(np.array, self.cameras)))

    def transferred_bytes(self) -> int:
        """Of the input and the results that are on the host, for each pixel position."""
        arrays = [*self.cameras, *(part for output in self.outputs for _, part in output.parts)]
        on_host = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
        return on_host // (self.size[0] * self.size[1])


@dataclass(frozen=True)
class RequestMaker:
    manifest: Manifest
    form: FrameFormat
    allocate_on_gpu: Callable[..., Array] | None  # None for a back end on the CPU

    def request(self, frames: Any, call: Call) -> Request:
        description = self.manifest.description
        stream = None if call.stream is None else stream_handle(call.stream)
        streams = set() if stream is None else {stream}

        def view(thing: Any, made_on: int | None = stream) -> Array:
            array, ready = view_of(thing, made_on)
            streams.update([ready] if ready else [])
            return array

        form = PLAIN if call.raw else self.form
        raws: list[Development] = []
        if form.develops:
            model, raws, cameras = developments(frames, self.manifest, form, view)
        else:
            model, cameras = cameras_of(frames, call.images, self.manifest, form, view)
        first, read = cameras[0], [plane for each in raws for plane in each.planes] or cameras
        if isinstance(read[0], DeviceArray) and self.allocate_on_gpu is None:
            raise Error(
                "The frames are on a GPU, but this engine runs on the CPU. "
                "Load it with device='cuda', or copy them to the host."
            )
        relayed_bytes = sum(camera.nbytes for camera in cameras) if call.caller or raws else 0
        caller = call.caller or Caller(model, isinstance(read[0], DeviceArray))
        on_gpu = self.allocate_on_gpu is not None if call.relayed else caller.on_gpu
        like = caller.array if on_gpu == caller.on_gpu else None
        raw = call.raw or (first.ndim == 2 and first.dtype.kind == "f" and not form.bits)
        colour = self._colour(first, form, raw)
        selection = select_views(
            description,
            call.select,
            raw=raw,
            every=bool(call.outputs),
            orientation=form.orientation,
        )

        def output(port: Port, given: Any) -> Output:
            is_map, is_result = port.colour == "map", port is description.outputs[0]
            tensor = self.manifest.result if is_result else port.name
            scale = round((self.manifest.tensors[tensor].channels / port.channels) ** 0.5)
            pixel, dtype = ((), np.dtype(np.float32)) if is_map else (first.shape[2:], first.dtype)
            pixel = () if call.raw and port.channels == 1 else pixel
            shape = (*selection.shape, first.shape[0] * scale, first.shape[1] * scale, *pixel)
            allocate = self.allocate_on_gpu if on_gpu and self.allocate_on_gpu else np.empty
            result = empty_like(like, shape, dtype, allocate) if given is None else given
            # A new array belongs to its library's current stream, whose work may still use it.
            array = view(result, None if given is None and like is not None else stream)
            if given is not None:
                _check_out(given, array, shape, dtype, on_gpu, read)
            slots = selection.slots.copy()
            if is_map or not is_result:
                slots["captured"] = -1
            parts = _parts(slots, array if pixel else array[..., None])
            own = colour_for("luma", dtype) if is_map or (call.raw and not pixel) else colour
            return Output(tensor, result, parts, own, scale, own is colour)

        ports = [description.outputs[0], *map(self._port, call.outputs)]
        paired = call.outputs and isinstance(call.out, tuple) and len(call.out) == len(ports)
        outs = call.out if paired else (call.out, *[None] * len(call.outputs))
        outputs = list(map(output, ports, outs))
        cameras = [camera[..., None] if camera.ndim == 2 else camera for camera in cameras]
        asynchronous = caller.on_gpu and stream is not None
        return Request(
            cameras,
            colour,
            selection,
            outputs,
            streams,
            asynchronous,
            caller,
            relayed_bytes,
            call.graph,
            raws,
            form.rig,
        )

    def _colour(self, camera: Array, form: FrameFormat, raw: bool) -> Colour:
        space: Space = (
            "luma" if camera.ndim == 2 else "grey" if camera.shape[2] == 1 else form.channel_order
        )
        if raw and camera.ndim == 3:
            return colour_for("ycbcr", camera.dtype)
        # Luma has black at 16, so scaling it is not a change of exposure. Only its depth is found.
        brightens = self.manifest.description.scales_with_exposure and space != "luma"
        return adapting_colour(space, camera.dtype, form.depth(camera.dtype), brightens)

    def _port(self, name: str) -> Port:
        others = {port.name: port for port in self.manifest.description.outputs[1:]}
        if name not in others:
            offer = f"Choose from {', '.join(others)}." if others else "Use a model that does."
            raise Error(f"{self.manifest.name} makes no {name} map. {offer}")
        return others[name]


def _check_out(
    given: Any,
    out: Array,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    on_gpu: bool,
    cameras: list[Array],
) -> None:
    if (isinstance(out, DeviceArray), out.shape, out.dtype) != (on_gpu, shape, dtype):
        raise Error(f"`out` is {describe(out)}. Make it {shape} {dtype}, where the input is.")
    check_alignment(out)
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
