"""One call's arguments, checked and brought to one form."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core.aliases import UserArray
from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.conversion import RawFrame
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.orientation import AS_STORED, ORIENTATIONS, Orientation
from lfrt.kernels.pixels import SLOT, ColourTransform, Space, adapting_colour, colour_for
from lfrt.model import Port
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.input.cameras import (
    Cameras,
    Frames,
    cameras_in,
    check_alignment,
    describe,
    spanned_grid,
    stored_grid,
)
from lfrt.runtime.input.format import PLAIN, FrameFormat
from lfrt.runtime.interop import empty_like, stream_handle, view_of
from lfrt.runtime.selection import Arrangement, Select, Selection, select_views

Allocate = Callable[..., Array]


@dataclass(frozen=True)
class Output:
    """A result, and how to fill it from a tensor of the last stage."""

    tensor: str
    result: Any  # as the caller gets it
    # Runs of evenly spaced views, (views, H, W, C), with their slots. Usually there is one.
    parts: list[tuple[NDArray[Any], Array]]
    colour: ColourTransform
    scale: int
    is_picture: bool
    keeps_cameras: bool  # a view that stands at a camera is a copy of that


class Caller(NamedTuple):
    """In a chain, the last result follows the first input."""

    array: object  # one of their own, whose library the result takes
    on_gpu: bool


@dataclass(frozen=True)
class Call:
    """The arguments of `Engine.__call__`."""

    select: Select = None
    out: UserArray | tuple[UserArray, ...] | None = None
    stream: object = None
    outputs: Sequence[str] = ()  # beside the result
    images: Mapping[str, UserArray] = field(default_factory=dict)
    views: GridShape | None = None
    span: float = 1


class Relay(NamedTuple):
    """A model's place in a chain."""

    caller: Caller | None = None  # set when the frames come from the model before
    stays_on_device: bool = False  # the result is for the next model
    result_order: Orientation = ORIENTATIONS[AS_STORED]  # in which the caller stores views


@dataclass(frozen=True)
class Request:
    cameras: list[Array]  # each (H, W, C), in the grid's order
    raws: list[RawFrame]  # if the cameras' pixels must first be made from these
    maps: list[Array]  # further inputs that are no pictures
    colour: ColourTransform
    selection: Selection
    outputs: list[Output]
    caller: Caller
    streams: set[int]  # of the caller: the work follows them, and they then follow it
    asynchronous: bool
    converted_bytes: int  # of cameras' pixels that lfrt made, which count toward its memory limit
    graph: int | None = None  # this one of the bundle's graphs, whatever the frame's size
    scale: Array | None = None  # on the device, once the input step has a place for it
    continues: bool = False  # the request before it was for other views of the same frame
    may_shrink: bool = True  # the gates compare the network itself, at any size
    # Once the input step has shrunk a large frame's `cameras`: by how much, and what they were.
    zoom: int = 1
    originals: Sequence[Array] = ()

    @property
    def size(self) -> tuple[int, int]:
        return self.cameras[0].shape[0], self.cameras[0].shape[1]

    @property
    def full_size(self) -> Sequence[Array]:
        """The cameras, at the result's own resolution."""
        return self.originals or self.cameras

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.cameras[0], DeviceArray)

    def with_copies(self, copy: Callable[[Array], Array]) -> "Request":
        """So that the caller may reuse their buffers."""
        if not self.raws:
            cameras, maps = (list(map(copy, arrays)) for arrays in (self.cameras, self.maps))
            return replace(self, cameras=cameras, maps=maps)
        raws = [raw._replace(planes=list(map(copy, raw.planes))) for raw in self.raws]
        return replace(self, raws=raws)

    def each_view(self) -> Iterator["Request"]:
        """For a model of one picture: a request for each view of the result."""
        alone = np.array([((1, 0, 0, 0), (0, 0, 0, 0), 0, -1)], SLOT)
        selection = Selection((1,), self.selection.positions[:1], alone)
        targets = [
            [views[n : n + 1] for slots, views in output.parts for n in range(len(slots))]
            for output in self.outputs
        ]
        for camera, *views in zip(self.selection.slots["source"], *targets, strict=True):
            outputs = zip(self.outputs, views, strict=True)
            yield replace(
                self,
                cameras=[self.cameras[camera]],
                raws=self.raws[camera : camera + 1],
                selection=selection,
                outputs=[replace(output, parts=[(alone, view)]) for output, view in outputs],
            )

    def each_cell(self) -> Iterator["Request"]:
        """For more cameras than the model takes: a request for each group of neighbours."""
        row_length = self.selection.shape[-1]
        for number, (cameras, views, selection) in enumerate(self.selection.cells):
            # Each run stays within a row of the result, and so within one of an output's parts.
            breaks = np.flatnonzero((np.diff(views) != 1) | (views[1:] % row_length == 0)) + 1
            runs = np.split(np.arange(len(views)), breaks)
            outputs = []
            for output in self.outputs:
                slots = _slots_for(selection, output.keeps_cameras)
                length = len(output.parts[0][0])
                places = (divmod(int(views[run[0]]), length) for run in runs)
                parts = [
                    (slots[run], output.parts[part][1][start : start + len(run)])
                    for run, (part, start) in zip(runs, places, strict=True)
                ]
                outputs.append(replace(output, parts=parts))
            yield replace(
                self,
                cameras=[self.cameras[camera] for camera in cameras],
                raws=[self.raws[camera] for camera in cameras if self.raws],
                selection=selection,
                outputs=outputs,
                continues=number > 0,
            )

    def transferred_bytes(self) -> int:
        """Of the input and the results that are on the host, for each pixel position."""
        arrays = [*self.cameras, *(part for output in self.outputs for _, part in output.parts)]
        on_host = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
        return on_host // (self.size[0] * self.size[1])


class _Streams:
    """Sees the caller's arrays, and notes the streams on which they become ready."""

    def __init__(self, stream: object) -> None:
        self.named = None if stream is None else stream_handle(stream)
        self.seen = set() if self.named is None else {self.named}

    def view(self, users_array: object, is_new: bool = False) -> Array:
        # A new array belongs to its library's current stream, whose work may still use it.
        array, ready = view_of(users_array, None if is_new else self.named)
        if ready:
            self.seen.add(ready)
        return array


@dataclass(frozen=True)
class RequestMaker:
    manifest: Manifest
    allocate_on_gpu: Allocate | None  # None for a back end on the CPU

    def request(self, frames: Frames, call: Call, form: FrameFormat, relay: Relay) -> Request:
        streams = _Streams(call.stream)
        maker = self
        if self.manifest.description.each_view:
            description = self.manifest.description.on(stored_grid(frames, form))
            maker = replace(self, manifest=replace(self.manifest, description=description))
        reader = maker.manifest
        if spanned := spanned_grid(frames, form, reader.description):
            reading = replace(reader.description, views_in=spanned, views_out=spanned)
            reader = replace(reader, description=reading)
        cameras = cameras_in(frames, call.images, reader, form, streams.view)
        first = cameras.pixels[0]
        is_raw = first.ndim == 2 and first.dtype.kind == "f" and not form.bits
        colour = colour_for("luma", first.dtype) if is_raw else self._colour(first, form)
        return maker._assembled(cameras, colour, call, relay, streams, is_raw, spanned)

    def raw_request(self, planes: NDArray[Any], call: Call, graph: int | None) -> Request:
        """For the gates: the frames are the network's own planes, and so are the results."""
        streams = _Streams(None)
        cameras = cameras_in(planes, call.images, self.manifest, PLAIN, streams.view)
        first = cameras.pixels[0]
        colour = colour_for("ycbcr" if first.ndim == 3 else "luma", first.dtype)
        request = self._assembled(cameras, colour, call, Relay(), streams, is_raw=True)
        return replace(request, graph=graph, may_shrink=False)

    def _assembled(
        self,
        cameras: Cameras,
        colour: ColourTransform,
        call: Call,
        relay: Relay,
        streams: _Streams,
        is_raw: bool,
        spanned: GridShape | None = None,
    ) -> Request:
        description = self.manifest.description
        is_on_gpu = isinstance(cameras.read[0], DeviceArray)
        if is_on_gpu and self.allocate_on_gpu is None:
            raise Error(
                "The frames are on a GPU, but this engine runs on the CPU. "
                "Load it with device='cuda', or copy them to the host."
            )
        caller = relay.caller or Caller(cameras.example, is_on_gpu)
        selection = select_views(
            description,
            call.select,
            raw=is_raw,
            every=bool(call.outputs),
            orientation=relay.result_order,
            arrangement=Arrangement(spanned, call.views, call.span),
        )
        receiver = caller
        if relay.stays_on_device and caller.on_gpu != (self.allocate_on_gpu is not None):
            receiver = Caller(None, not caller.on_gpu)
        results = _Results(self, cameras, colour, selection, receiver, streams, is_raw)
        ports = [description.outputs[0], *map(self._port, call.outputs)]
        outs: Sequence[object] = [call.out, *[None] * len(call.outputs)]
        if call.outputs and isinstance(call.out, tuple) and len(call.out) == len(ports):
            outs = call.out
        are_ours = relay.caller or cameras.raws
        return Request(
            cameras=[
                camera[..., None] if camera.ndim == 2 else camera for camera in cameras.pixels
            ],
            raws=cameras.raws,
            maps=cameras.maps,
            colour=colour,
            selection=selection,
            outputs=list(map(results.output, ports, outs)),
            caller=caller,
            streams=streams.seen,
            asynchronous=caller.on_gpu and streams.named is not None,
            converted_bytes=sum(camera.nbytes for camera in cameras.pixels) if are_ours else 0,
        )

    def _colour(self, camera: Array, form: FrameFormat) -> ColourTransform:
        space: Space = form.channel_order
        if camera.ndim == 2 or camera.shape[2] == 1:
            space = "luma" if camera.ndim == 2 else "grey"
        # Luma has black at 16, so scaling it is not a change of exposure. Only its depth is found.
        brightens = self.manifest.description.scales_with_exposure and space != "luma"
        return adapting_colour(space, camera.dtype, form.depth(camera.dtype), brightens)

    def _port(self, name: str) -> Port:
        others = {port.name: port for port in self.manifest.description.outputs[1:]}
        if name not in others:
            offer = f"Choose from {', '.join(others)}." if others else "Use a model that does."
            raise Error(f"{self.manifest.name} makes no {name} map. {offer}")
        return others[name]


class _Results(NamedTuple):
    """Makes or checks the arrays that one call fills."""

    maker: RequestMaker
    cameras: Cameras
    colour: ColourTransform
    selection: Selection
    receiver: Caller
    streams: _Streams
    is_raw: bool

    def output(self, port: Port, out: object) -> Output:
        manifest = self.maker.manifest
        first = self.cameras.pixels[0]
        is_map = port.colour == "map"
        is_result = port is manifest.description.outputs[0]
        tensor = manifest.result if is_result else port.name
        scale = round((manifest.tensors[tensor].channels / port.channels) ** 0.5)
        is_plane = is_map or (self.is_raw and port.channels == 1)
        pixel = () if is_plane else first.shape[2:]
        dtype = np.dtype(np.float32) if is_map else first.dtype
        shape = (*self.selection.shape, first.shape[0] * scale, first.shape[1] * scale, *pixel)
        example, on_gpu = self.receiver
        if out is None:
            allocate = (on_gpu and self.maker.allocate_on_gpu) or np.empty
            result = empty_like(example, shape, dtype, allocate)
            array = self.streams.view(result, is_new=example is not None)
        else:
            result = out
            array = self.streams.view(out)
            _check_out(out, array, shape, dtype, on_gpu, self.cameras.read)
        keeps_cameras = is_result and not is_map
        slots = _slots_for(self.selection, keeps_cameras)
        parts = _parts(slots, array if pixel else array[..., None])
        colour = colour_for("luma", dtype) if is_plane else self.colour
        if port.name == "disparity" and self.selection.step != 1:
            colour = replace(colour, to_pixels=colour.to_pixels * np.float32(self.selection.step))
        return Output(tensor, result, parts, colour, scale, colour is self.colour, keeps_cameras)


def _slots_for(selection: Selection, keeps_cameras: bool) -> NDArray[Any]:
    slots = selection.slots.copy()
    if not keeps_cameras:
        slots["captured"] = -1
    return slots


def _check_out(
    users_out: object,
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
    if repeats or locked or isinstance(users_out, list | tuple):
        raise Error("`out` cannot be written in place. Pass a writable array.")
    if any(overlap(out, camera) for camera in cameras):
        raise Error("`out` shares memory with the input. Pass a separate buffer.")


def overlap(first: Array, second: Array) -> bool:
    if isinstance(first, DeviceArray):
        return isinstance(second, DeviceArray) and first.overlaps(second)
    return isinstance(second, np.ndarray) and np.shares_memory(first, second)


def _parts(slots: NDArray[Any], array: Array) -> list[tuple[NDArray[Any], Array]]:
    if array.ndim == 4:
        return [(slots, array)]
    if array.strides[0] == array.shape[1] * array.strides[1]:
        return [(slots, array.reshape(-1, *array.shape[2:]))]
    return [(row, array[u]) for u, row in enumerate(slots.reshape(array.shape[:2]))]
