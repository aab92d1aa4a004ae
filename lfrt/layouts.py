"""Conversions between the layouts of a light field, on NumPy, torch, CuPy or other GPU arrays.

Views are (U, V, H, W[, C]), a mosaic is (U·H, V·W[, C]) and a MacPI is (H·U, W·V[, C]). Each
result is a new array of the input's kind, where the input lives, unless `out` is given. On a GPU
the work is one kernel, ordered on `stream`, or else on the stream of the input's library.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np

from lfrt.core.aliases import UserArray
from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape, as_shape
from lfrt.kernels import driver, layouts
from lfrt.kernels.launcher import WORD_TYPES, Launcher
from lfrt.kernels.ops import HOST_OPS, Ops, copy_any_shape, gpu_ops
from lfrt.runtime.input.cameras import check_alignment, describe
from lfrt.runtime.interop import empty_like, stream_handle, view_of
from lfrt.runtime.request import overlap

__all__ = [
    "macpi_to_mosaic",
    "macpi_to_views",
    "mosaic_to_macpi",
    "mosaic_to_views",
    "pixel_shuffle",
    "pixel_unshuffle",
    "views_to_macpi",
    "views_to_mosaic",
]

Shape = tuple[int, ...]


def views_to_mosaic(
    views: UserArray, *, out: UserArray | None = None, stream: object = None
) -> Any:
    return _convert(layouts.views_to_mosaic, views, _image_shape, (4, 2), out, stream)


def views_to_macpi(views: UserArray, *, out: UserArray | None = None, stream: object = None) -> Any:
    return _convert(layouts.views_to_macpi, views, _image_shape, (4, 2), out, stream)


def mosaic_to_views(
    image: UserArray, grid: GridShape, *, out: UserArray | None = None, stream: object = None
) -> Any:
    return _convert(
        layouts.mosaic_to_views, image, lambda s: _views_shape(s, grid), (2, 4), out, stream
    )


def macpi_to_views(
    image: UserArray, grid: GridShape, *, out: UserArray | None = None, stream: object = None
) -> Any:
    return _convert(
        layouts.macpi_to_views, image, lambda s: _views_shape(s, grid), (2, 4), out, stream
    )


def mosaic_to_macpi(
    image: UserArray, grid: GridShape, *, out: UserArray | None = None, stream: object = None
) -> Any:
    return _between_images(layouts.mosaic_to_macpi, image, grid, out, stream)


def macpi_to_mosaic(
    image: UserArray, grid: GridShape, *, out: UserArray | None = None, stream: object = None
) -> Any:
    return _between_images(layouts.macpi_to_mosaic, image, grid, out, stream)


def pixel_shuffle(
    planes: UserArray, factor: int, *, out: UserArray | None = None, stream: object = None
) -> Any:
    """(..., C·r², H, W) to (..., C, H·r, W·r), as PyTorch orders it."""

    def shape(source: Shape) -> Shape:
        if len(source) < 3 or factor not in range(1, 33) or source[-3] % factor**2:
            raise Error(
                f"Cannot shuffle {source} by {factor}. Pass (..., C·r², H, W), and r up to 32."
            )
        return (*source[:-3], source[-3] // factor**2, source[-2] * factor, source[-1] * factor)

    return _convert(layouts.pixel_shuffle, planes, shape, None, out, stream)


def pixel_unshuffle(
    image: UserArray, factor: int, *, out: UserArray | None = None, stream: object = None
) -> Any:
    """The inverse of `pixel_shuffle`."""

    def shape(source: Shape) -> Shape:
        if (
            len(source) < 3
            or factor not in range(1, 33)
            or source[-2] % factor
            or source[-1] % factor
        ):
            raise Error(
                f"Cannot unshuffle {source} by {factor}. Pass (..., C, H·r, W·r), and r up to 32."
            )
        return (*source[:-3], source[-3] * factor**2, source[-2] // factor, source[-1] // factor)

    return _convert(layouts.pixel_unshuffle, image, shape, None, out, stream)


def _image_shape(views: Shape) -> Shape:
    if len(views) not in (4, 5):
        raise Error(f"Got shape {views}. Pass views as (U, V, H, W) or (U, V, H, W, C).")
    u, v = as_shape(views[:2])
    return u * views[2], v * views[3], *views[4:]


def _views_shape(image: Shape, grid: GridShape) -> Shape:
    u, v = as_shape(grid)
    if len(image) not in (2, 3) or image[0] % u or image[1] % v:
        raise Error(
            f"An image of shape {image} does not divide into {u}x{v} views. Check the grid."
        )
    return u, v, image[0] // u, image[1] // v, *image[2:]


def _between_images(
    change: Callable[..., None],
    image: UserArray,
    grid: GridShape,
    out: UserArray | None,
    stream: object,
) -> Any:
    def step(ops: Ops, source: Array, target: Array) -> None:
        change(ops, source, grid, target)

    return _convert(step, image, lambda s: _image_shape(_views_shape(s, grid)), (2, 2), out, stream)


def _convert(
    change: Callable[[Ops, Array, Array], None],
    users_array: UserArray,
    shape_of: Callable[[Shape], Shape],
    axes: Sequence[int] | None,  # of the source and the target without a colour axis
    out: UserArray | None,
    stream: object,
) -> Any:
    named_stream = None if stream is None else stream_handle(stream)
    source, source_stream = view_of(users_array, named_stream)
    shape = shape_of(source.shape)
    gpu = _gpu_holding(source)
    allocate = gpu.empty if gpu else np.empty
    with gpu.current() if gpu else nullcontext(), ExitStack() as afterwards:
        result = empty_like(users_array, shape, source.dtype, allocate) if out is None else out
        target, target_stream = view_of(result, None if out is None else named_stream)
        _check_target(target, source, shape)
        if 0 in shape:
            return result

        # The kernels take dense arrays, so any other goes through a dense copy.
        dense_source, dense_target = (
            array if _is_dense(array) else allocate(array.shape, array.dtype)
            for array in (source, target)
        )
        ops = HOST_OPS
        if gpu and source_stream and target_stream:
            work_stream = named_stream or source_stream
            _order_streams(gpu, work_stream, {source_stream, target_stream}, afterwards)
            ops = gpu_ops(Launcher(lambda launch: gpu.launch(launch, work_stream)))
            # With no stream, the result is ready on return. Copies must outlive the work on them.
            has_copies = dense_source is not source or dense_target is not target
            if named_stream is None or has_copies:
                afterwards.callback(gpu.call, "cuStreamSynchronize", work_stream)

        if dense_source is not source:
            copy_any_shape(ops, source, dense_source)
        source_axes, target_axes = axes or (None, None)
        change(ops, _for_kernel(dense_source, source_axes), _for_kernel(dense_target, target_axes))
        if dense_target is not target:
            copy_any_shape(ops, dense_target, target)
    return result


def _gpu_holding(array: Array) -> driver.Gpu | None:
    if not isinstance(array, DeviceArray):
        return None
    if array.dtype.itemsize not in WORD_TYPES:
        raise Error(f"A GPU array of {array.dtype} has no layout kernel. Convert it.")
    check_alignment(array)
    first = driver.open_gpu(0)
    with first.current():
        return driver.open_gpu(first.holder_of(array.pointer))


def _check_target(target: Array, source: Array, shape: Shape) -> None:
    if (type(target), target.shape, target.dtype) != (type(source), shape, source.dtype):
        raise Error(
            f"`out` is {describe(target)}. Make it {shape} {source.dtype}, where the input is."
        )
    if overlap(target, source):
        raise Error("`out` shares memory with the input. Pass a separate buffer.")


def _is_dense(array: Array) -> bool:
    return array.is_dense if isinstance(array, DeviceArray) else array.flags.c_contiguous


def _order_streams(
    gpu: driver.Gpu, work_stream: int, streams: set[int], afterwards: ExitStack
) -> None:
    """The work follows these streams, and they then follow it."""
    event = gpu.new_event()
    afterwards.callback(gpu.call, "cuEventDestroy", event)
    for other in streams - {work_stream}:
        gpu.order(other, work_stream, event)
        afterwards.callback(gpu.order, work_stream, other, event)


def _for_kernel(array: Array, axes_without_colour: int | None) -> Array:
    """Planes get one leading axis, and a light field gets a colour axis."""
    if axes_without_colour is None:
        return array.reshape(-1, *array.shape[-2:])
    return array[..., None] if array.ndim == axes_without_colour else array
