"""`kernels.views` or `kernels.pair_views` as a last stage."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array
from lfrt.core.errors import brief
from lfrt.kernels import detail_gpu
from lfrt.kernels.launcher import Launcher
from lfrt.kernels.pair_gpu import GpuPairRenderer
from lfrt.kernels.view_jobs import (
    DISPARITY_SCALE,
    MAP_BYTES,
    PAIR_BYTES,
    Detailing,
    Drawing,
    Renderer,
    ViewMaps,
    aims_at,
    pair_aims_at,
)
from lfrt.kernels.views_gpu import GpuRenderer
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.devices.base import Device, FrameJob, phase
from lfrt.runtime.fallbacks import KernelError, is_out_of_memory
from lfrt.runtime.output.base import TileTargets
from lfrt.runtime.output.magnifier import Magnifier
from lfrt.runtime.request import Request


class ViewsKernel:
    bytes_a_pixel: ClassVar[int] = MAP_BYTES
    _aims_at = staticmethod(aims_at)
    _on_gpu: ClassVar[type[GpuRenderer]] = GpuRenderer

    def __init__(
        self,
        manifest: Manifest,
        inputs: Mapping[str, Array],
        device: Device,
        allocate: Callable[..., Array],
    ) -> None:
        stage = manifest.stages[-1]
        self._phase = f"stage {len(manifest.stages) - 1}"
        by_source = {
            stage.whole_frame_tensors.get(name, name): array for name, array in inputs.items()
        }
        self._view_maps = ViewMaps(*(by_source[name] for name in ViewMaps._fields))
        self._device = device
        self._packed_for: Callable[[], FrameJob | None] = lambda: None
        height, width = self._view_maps.surface.shape[2:]
        self._renderer: Renderer
        add_detail: Callable[[Detailing], None] = _add_detail_on_cpu
        if device.gpu:
            launcher = cast(Launcher, device.ops)
            self._renderer = self._on_gpu((height, width), allocate, launcher)
            add_detail = partial(detail_gpu.add_detail, launcher)
        else:
            with _failures_as_kernel_errors():
                on_cpu = self._on_cpu()
            self._renderer = on_cpu((height, width), allocate)
        unit = self._view_maps.unit
        self._magnifier = Magnifier(self._renderer, add_detail, unit, (height, width), allocate)

    @staticmethod
    def _on_cpu() -> Callable[..., Renderer]:
        from lfrt.kernels.views_cpu import CpuRenderer  # Numba is slow to import

        return CpuRenderer

    def view_groups(self, request: Request) -> list[slice]:
        return [slice(0, len(request.selection.positions))]

    def write(self, request: Request, job: FrameJob, views: slice, targets: TileTargets) -> None:
        (_, pictures), *others = targets.outputs
        maps = others[0][1] if others else None
        frame = targets.frame
        box = targets.interior
        with phase(job, self._phase), _failures_as_kernel_errors():
            if self._packed_for() is not job:
                self._renderer.pack(self._view_maps, frame)
                self._packed_for = weakref.ref(job)
            for slots, picture, disparity in _paired(pictures, maps):
                aims = self._aims_at(request.selection.positions[slots["source"]])
                is_captured = slots["captured"] >= 0
                if disparity is None:
                    aims[is_captured] = 0
                scale = DISPARITY_SCALE * request.selection.step
                drawing = Drawing(aims, picture, disparity, job.bad_output, scale)
                if request.zoom > 1:
                    self._magnifier.draw(drawing, frame, request, box)
                else:
                    self._renderer.draw(drawing, frame, box.rows.start, box.columns.start)
                rows, columns = box.size
                for slot in np.flatnonzero(is_captured):
                    camera = frame.cameras[slots["captured"][slot]][frame.top :, frame.left :]
                    self._device.ops.copy(camera[:rows, :columns], picture[int(slot)])


class PairKernel(ViewsKernel):
    bytes_a_pixel = PAIR_BYTES
    _aims_at = staticmethod(pair_aims_at)
    _on_gpu = GpuPairRenderer

    @staticmethod
    def _on_cpu() -> Callable[..., Renderer]:
        from lfrt.kernels.pair_cpu import CpuPairRenderer

        return CpuPairRenderer


def _add_detail_on_cpu(job: Detailing) -> None:
    from lfrt.kernels.detail_cpu import add_detail  # Numba is slow to import

    add_detail(job)


def _paired(
    pictures: list[tuple[NDArray[Any], Array]], maps: list[tuple[NDArray[Any], Array]] | None
) -> Iterator[tuple[NDArray[Any], Array, Array | None]]:
    """Runs of views with their maps. One result may be a single run, and the other one a row."""
    count = max(len(pictures), len(maps or ()))

    def split(parts: list[tuple[NDArray[Any], Array]]) -> Iterator[tuple[NDArray[Any], Array]]:
        for slots, views in parts:
            length = len(slots) * len(parts) // count
            for start in range(0, len(slots), length):
                yield slots[start : start + length], views[start : start + length]

    disparities = [views for _, views in split(maps)] if maps else [None] * count
    for (slots, picture), disparity in zip(split(pictures), disparities, strict=True):
        yield slots, picture, disparity


@contextmanager
def _failures_as_kernel_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of Numba, NVRTC and the driver share no base
        if is_out_of_memory(error):
            raise
        raise KernelError(brief(error)) from error
