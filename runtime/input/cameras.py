"""The forms in which a caller may hand over a frame, each seen as one array for each camera."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lfrt.core.aliases import UserArray
from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.buffers import PixelFormat, plain_frame
from lfrt.core.colour import PIXEL_DTYPES, white_level
from lfrt.core.conversion import RawFrame
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape, as_shape, holds_shape, shape_text
from lfrt.core.layouts import to_views
from lfrt.core.limits import MAX_SIDE, MAX_VIEWS
from lfrt.model import Description
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.input.format import FrameFormat

# One array that holds every camera, or a list of the cameras' arrays, rows or planes.
Frames = UserArray | Sequence["Frames"]


class Cameras(NamedTuple):
    """A frame's cameras, in the grid's order."""

    example: object  # one of the caller's own arrays
    pixels: list[Array]  # with `raws`, these only stand in for what those will become
    raws: list[RawFrame]
    maps: list[Array]  # further inputs that are no pictures, each (H, W, 1) float32

    @property
    def read(self) -> list[Array]:
        """The caller's memory."""
        return [plane for raw in self.raws for plane in raw.planes] or self.pixels


def cameras_in(
    frames: Frames,
    images: Mapping[str, UserArray],
    manifest: Manifest,
    form: FrameFormat,
    view: Callable[[Any], Array],
) -> Cameras:
    order = form.order.cameras(manifest.description.grid.cameras)
    is_bgr = form.channel_order == "bgr"
    if form.pixel_format:
        example, planes = _planes_in_buffers(frames, manifest, form, form.pixel_format, view)
        raws = [
            form.pixel_format.raw_frame(camera_planes, form.bits, is_bgr)
            for camera_planes in planes
        ]
        like = np.broadcast_to(np.zeros((), planes[0][0].dtype), (*planes[0][0].shape, 3))
        _, maps = _further_inputs(images, manifest, like, view)
    else:
        if form.layout:
            example = frames
            cameras = _cameras_in_image(view(frames), manifest, form)
        else:
            example, cameras = _listed(frames, manifest, view)
        _check_cameras(cameras)
        further, maps = _further_inputs(images, manifest, cameras[0], view)
        if not form.rig:
            return Cameras(example, [cameras[index] for index in order] + further, [], maps)
        raws = [plain_frame(camera, white_level(camera.dtype, form.bits)) for camera in cameras]
        like = np.broadcast_to(np.zeros((), cameras[0].dtype), cameras[0].shape)
    if form.rig:
        bits = form.depth(like.dtype)
        raws = [form.rig.added_to(raw, index, bits, is_bgr) for index, raw in enumerate(raws)]
    return Cameras(example, [like] * len(raws), [raws[index] for index in order], maps)


def _planes_in_buffers(
    frames: Frames,
    manifest: Manifest,
    form: FrameFormat,
    pixels: PixelFormat,
    view: Callable[[Any], Array],
) -> tuple[Any, list[list[Array]]]:
    def parts_of(frame: Frames) -> list[Array]:
        return [view(part) for part in (frame if isinstance(frame, list | tuple) else [frame])]

    if form.layout:
        model = frames
        by_plane = [_cameras_in_image(p, manifest, form) for p in pixels.planes(parts_of(frames))]
        if pixels.bayer >= 0 and any(side % 2 for side in by_plane[0][0].shape):
            raise Error("Each camera's part of a Bayer frame must have even sides. Crop the frame.")
        planes = [list(camera) for camera in zip(*by_plane, strict=True)]
    elif isinstance(frames, list | tuple):
        model, buffers = _listed(frames, manifest, parts_of)
        planes = list(map(pixels.planes, buffers))
    else:
        model, buffers = _listed(frames, manifest, view)
        planes = [pixels.planes([buffer]) for buffer in buffers]
    _check_cameras([camera[0] for camera in planes])
    return model[0] if isinstance(model, list | tuple) else model, planes


def stored_grid(frames: Frames, form: FrameFormat) -> GridShape:
    """For a model that takes any grid. A flat list is a row, unless a rig gives its grid."""
    if form.layout:
        return form.grid or (1, 1)
    if not isinstance(frames, list | tuple):
        return as_shape(getattr(frames, "shape", (1, 1))[:2])
    if frames and isinstance(frames[0], list | tuple) and not form.pixel_format:
        return as_shape((len(frames), len(frames[0])))
    return form.rig.grid if form.rig else as_shape((1, len(frames)))


def spanned_grid(frames: Frames, form: FrameFormat, description: Description) -> GridShape | None:
    """The cameras' own, if they are more than the model's and it can span them."""
    own = description.grid.cameras
    if form.layout:
        stored = form.grid or own
    elif form.rig:
        stored = form.rig.grid
    elif not isinstance(frames, list | tuple):
        shape = getattr(frames, "shape", own)
        stored = (shape[0], shape[1]) if len(shape) > 2 else own
    elif frames and isinstance(frames[0], list | tuple) and not form.pixel_format:
        stored = len(frames), len(frames[0])
    else:
        side = math.isqrt(len(frames))
        is_square = own[0] > 1 and side**2 == len(frames)
        stored = (side, side) if is_square else (1, len(frames))
    is_larger = stored != own and 0 < min(stored) <= max(stored) <= MAX_VIEWS
    return stored if is_larger and description.spans(stored) else None


def _listed(
    frames: Frames, manifest: Manifest, view: Callable[[Any], Any]
) -> tuple[Any, list[Any]]:
    rows, columns = shape = manifest.description.grid.cameras
    takes = f"{manifest.name} takes {shape_text(shape)}"
    if isinstance(frames, list | tuple):
        is_nested = all(isinstance(row, list | tuple) and len(row) == columns for row in frames)
        if len(frames) == rows and is_nested:
            frames = [frame for row in frames for frame in row]
        if len(frames) != rows * columns:
            raise Error(f"Got {len(frames)} frames, but {takes}. Pass them row by row.")
        return frames[0], [view(frame) for frame in frames]
    array = view(frames)
    if array.ndim not in (4, 5):
        raise Error(
            f"Got shape {array.shape}. Pass (U, V, H, W, C) or (U, V, H, W) luma, or load the "
            "engine with the `layout` of a single image."
        )
    if array.shape[:2] != shape:
        raise Error(
            f"Got {shape_text(array.shape)} views, but {takes}. Pass those of the cameras, as "
            f"({rows}, {columns}, H, W, C): views[::6, ::6] are a 7x7's corners."
        )
    return frames, [array[u, v] for u, v in np.ndindex(shape)]


def _cameras_in_image(image: Array, manifest: Manifest, form: FrameFormat) -> list[Array]:
    """Strided views, which the first kernel reads in place. A larger grid gives its centre."""
    grid = manifest.description.grid
    down, across = stored = as_shape(form.grid or grid.cameras)
    if image.ndim not in (2, 3) or image.shape[0] % down or image.shape[1] % across:
        raise Error(
            f"Got shape {image.shape}, which is not a {form.layout} of {down}x{across} views."
        )
    if stored != grid.cameras and not holds_shape(stored, grid.scene):
        raise Error(
            f"{manifest.name} takes a grid of {shape_text(grid.cameras)}, or of at least "
            f"{shape_text(grid.scene)}."
        )
    rows, columns = grid.within(stored)
    views = to_views(image, "macpi" if form.layout == "macpi" else "mosaic", stored)
    return [views[u, v] for u in rows for v in columns]


def _further_inputs(
    images: Mapping[str, UserArray], manifest: Manifest, like: Array, view: Callable[[Any], Array]
) -> tuple[list[Array], list[Array]]:
    """The pictures and the maps. Each pixel of a larger one's cells counts as one more camera."""
    description = manifest.description
    # A stored reference brings its matches along.
    ports = description.further_inputs if images else description.given_inputs
    if set(images) != {port.name for port in ports}:
        wanted = " and ".join(repr(port.name) for port in ports) or "no other image"
        raise Error(
            f"{manifest.name} takes {wanted} beside the views. Pass each as `images={{NAME: "
            "image}`, or with --image NAME=FILE."
        )
    pictures: list[Array] = []
    maps: list[Array] = []
    for port in ports:
        image = view(images[port.name])
        step = port.scale
        is_map = port.colour == "map"
        shape = (like.shape[0] * step, like.shape[1] * step, *(() if is_map else like.shape[2:]))
        dtype = np.dtype(np.float32) if is_map else like.dtype
        if (type(image), image.shape, image.dtype) != (type(like), shape, dtype):
            raise Error(
                f"{port.name} is {describe(image)}. Make it {shape} {dtype}, where the views are."
            )
        check_alignment(image)
        cells = [image[y::step, x::step] for y, x in np.ndindex(step, step)]
        if is_map:
            maps += [cell[..., None] for cell in cells]
        else:
            pictures += cells
    return pictures, maps


def describe(array: Array) -> str:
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
                f"Frame {index} is {describe(camera)}, but frame 0 is {describe(first)}. "
                "Every camera must deliver the same."
            )
        check_alignment(camera)
    if first.ndim < 2 or first.shape[2:] not in ((), (1,), (3,)):
        raise Error(
            f"Each view has shape {first.shape}. Pass (H, W, 3) colour, (H, W, 1) grey or (H, W) "
            "luma. For a camera's own buffers, load the engine with their `pixel_format`."
        )
    if not all(0 < side <= MAX_SIDE for side in first.shape[:2]):
        raise Error(f"Each view has shape {first.shape}. Its sides must be 1 to {MAX_SIDE} pixels.")


def check_alignment(array: Array) -> None:
    size = array.dtype.itemsize
    if isinstance(array, DeviceArray) and any(n % size for n in (array.pointer, *array.strides)):
        raise Error(f"The GPU array's address or pitch is not a multiple of {size} bytes. Copy it.")
