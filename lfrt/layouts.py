"""Conversions between the layouts of a light field, on NumPy, torch, CuPy or other GPU arrays.

Views are (U, V, H, W[, C]), a mosaic is (U·H, V·W[, C]) and a MacPI is (H·U, W·V[, C]). Each
result is a new array of the input's kind, where the input lives, unless `out` is given. On a GPU
the work is one kernel, ordered on `stream`, or else on the stream of the input's library.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from lfrt.core.arrays import DeviceArray
from lfrt.core.errors import Error
from lfrt.core.grid import as_shape
from lfrt.kernels import driver, layouts, twins
from lfrt.kernels.launcher import WORD_TYPES, Launcher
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

Grid = tuple[int, int]
Shape = tuple[int, ...]


def views_to_mosaic(views: Any, *, out: Any = None, stream: Any = None) -> Any:
    return _convert(layouts.views_to_mosaic, views, _image_shape, (4, 2), out, stream)


def views_to_macpi(views: Any, *, out: Any = None, stream: Any = None) -> Any:
    return _convert(layouts.views_to_macpi, views, _image_shape, (4, 2), out, stream)


def mosaic_to_views(image: Any, grid: Grid, *, out: Any = None, stream: Any = None) -> Any:
    return _convert(
        layouts.mosaic_to_views, image, lambda s: _views_shape(s, grid), (2, 4), out, stream
    )


def macpi_to_views(image: Any, grid: Grid, *, out: Any = None, stream: Any = None) -> Any:
    return _convert(
        layouts.macpi_to_views, image, lambda s: _views_shape(s, grid), (2, 4), out, stream
    )


def mosaic_to_macpi(image: Any, grid: Grid, *, out: Any = None, stream: Any = None) -> Any:
    return _between_images(layouts.mosaic_to_macpi, image, grid, out, stream)


def macpi_to_mosaic(image: Any, grid: Grid, *, out: Any = None, stream: Any = None) -> Any:
    return _between_images(layouts.macpi_to_mosaic, image, grid, out, stream)


def pixel_shuffle(planes: Any, factor: int, *, out: Any = None, stream: Any = None) -> Any:
    """(..., C·r², H, W) to (..., C, H·r, W·r), as PyTorch orders it."""

    def shape(given: Shape) -> Shape:
        if len(given) < 3 or factor not in range(1, 33) or given[-3] % factor**2:
            raise Error(
                f"Cannot shuffle {given} by {factor}. Pass (..., C·r², H, W), and r up to 32."
            )
        return (*given[:-3], given[-3] // factor**2, given[-2] * factor, given[-1] * factor)

    return _convert(layouts.pixel_shuffle, planes, shape, None, out, stream)


def pixel_unshuffle(image: Any, factor: int, *, out: Any = None, stream: Any = None) -> Any:
    """The inverse of `pixel_shuffle`."""

    def shape(given: Shape) -> Shape:
        if len(given) < 3 or factor not in range(1, 33) or given[-2] % factor or given[-1] % factor:
            raise Error(
                f"Cannot unshuffle {given} by {factor}. Pass (..., C, H·r, W·r), and r up to 32."
            )
        return (*given[:-3], given[-3] * factor**2, given[-2] // factor, given[-1] // factor)

    return _convert(layouts.pixel_unshuffle, image, shape, None, out, stream)


def _image_shape(views: Shape) -> Shape:
    if len(views) not in (4, 5):
        raise Error(f"Got shape {views}. Pass views as (U, V, H, W) or (U, V, H, W, C).")
    u, v = as_shape(views[:2])
    return u * views[2], v * views[3], *views[4:]


def _views_shape(image: Shape, grid: Grid) -> Shape:
    u, v = as_shape(grid)
    if len(image) not in (2, 3) or image[0] % u or image[1] % v:
        raise Error(
            f"An image of shape {image} does not divide into {u}x{v} views. Check the grid."
        )
    return u, v, image[0] // u, image[1] // v, *image[2:]


def _between_images(
    change: Callable[..., None], image: Any, grid: Grid, out: Any, stream: Any
) -> Any:
    def step(ops: Any, source: Any, target: Any) -> None:
        change(ops, source, grid, target)

    return _convert(step, image, lambda s: _image_shape(_views_shape(s, grid)), (2, 2), out, stream)


def _convert(
    change: Callable[[Any, Any, Any], None],
    given: Any,
    shape_of: Callable[[Shape], Shape],
    axes: Sequence[int] | None,  # of the source and the target without a colour axis
    out: Any,
    stream: Any,
) -> Any:
    stream = None if stream is None else stream_handle(stream)
    source, ready = view_of(given, stream)
    shape = shape_of(source.shape)
    with ExitStack() as context:
        gpu = None
        if isinstance(source, DeviceArray):
            if source.dtype.itemsize not in WORD_TYPES:
                raise Error(f"A GPU array of {source.dtype} has no layout kernel. Convert it.")
            check_alignment(source)
            with driver.open_gpu(0).current():
                gpu = driver.open_gpu(driver.open_gpu(0).holder_of(source.pointer))
            context.enter_context(gpu.current())
        result = (
            empty_like(given, shape, source.dtype, gpu.empty if gpu else np.empty)
            if out is None
            else out
        )
        target, free = view_of(result, None if out is None else stream)
        if (type(target), target.shape, target.dtype) != (type(source), shape, source.dtype):
            raise Error(
                f"`out` is {describe(target)}. Make it {shape} {source.dtype}, where the input is."
            )
        if overlap(target, source):
            raise Error("`out` shares memory with the input. Pass a separate buffer.")
        if 0 in shape:
            return result
        ops: Any = twins
        if gpu and ready and free:
            own, event = stream or ready, gpu.new_event()
            context.callback(gpu.call, "cuEventDestroy", event)
            for other in {ready, free} - {own}:
                gpu.order(other, own, event)
                context.callback(gpu.order, own, other, event)
            ops = Launcher(lambda launch: gpu.launch(launch, own))
        pair = [source, target]
        for index, array in enumerate(pair):
            if not (array.is_dense if isinstance(array, DeviceArray) else array.flags.c_contiguous):
                pair[index] = (gpu.empty if gpu else np.empty)(array.shape, array.dtype)
        # With no stream, the result is ready on return. Dense copies must outlive the work on them.
        if gpu and (stream is None or pair != [source, target]):
            context.callback(gpu.call, "cuStreamSynchronize", own)
        if pair[0] is not source:
            _copy(ops, source, pair[0])
        if axes is None:
            change(ops, *(array.reshape(-1, *array.shape[-2:]) for array in pair))
        else:
            change(
                ops, *(a[..., None] if a.ndim == n else a for a, n in zip(pair, axes, strict=True))
            )
        if pair[1] is not target:
            _copy(ops, pair[1], target)
    return result


def _copy(ops: Any, source: Any, target: Any) -> None:
    """The copy kernel takes four axes."""
    for index in np.ndindex(source.shape[:-4]):
        ops.copy(source[index], target[index])
