"""Runs `kernels.views` in place of a model's last stage, on the CPU or on the engine's stream."""

import importlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error, brief
from lfrt.core.view_weights import LAST
from lfrt.kernels.arrays import DeviceArray
from lfrt.kernels.pixels import Frame
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.devices.base import Device
from lfrt.runtime.request import Output, Request
from lfrt.runtime.tiling.planner import Box

ROWS_A_TASK = 8
MAP_BYTES = 4 * (8 + 4) * 4  # for each pixel position: four cameras' maps and doubled luma
FLOPS_A_PIXEL = 1100  # of one view, if no two candidates are the same


def kernel_is_installed(device: Device) -> bool:
    return find_spec("numba_cuda" if device.gpu else "numba") is not None


def views_cost(pixels: int, views: int) -> tuple[int, int]:
    """Bytes read, and arithmetic. All the views of a block read the same maps, from the cache."""
    return MAP_BYTES * pixels, FLOPS_A_PIXEL * pixels * views


class ViewsKernel:
    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._device, self._views = device, importlib.import_module("lfrt.kernels.views")
        self._whole = {source: name for name, source in manifest.stages[-1].whole.items()}
        self._woven: tuple[Any, list[Any]] | None = None
        self._table = lru_cache(maxsize=64)(self._uploaded)

    def __call__(
        self,
        inputs: dict[str, Any],
        request: Request,
        output: Output,
        frame: Frame,
        interior: Box,
        parts: list[tuple[NDArray[Any], Any]],
        bad_output: Any,
    ) -> None:
        colour = frame.colour
        mixing = np.insert(colour.to_pixels, 3, 0, axis=1)
        if output.tensor == "disparity":
            mixing[0] = 0, 0, 0, -1 / LAST, 0
        largest = colour.white if parts[0][1].dtype.kind == "u" else 0
        levels = np.array([colour.white, *colour.usual, colour.most_gain, largest], np.float32)
        peak = self._constant(np.zeros(1, np.float32)) if frame.peak is None else frame.peak
        shared = [
            *self._maps(inputs, request),
            inputs["unit"].reshape(2),
            inputs["near"].reshape(1),
            peak,
        ]
        for slots, target in parts:
            aims = self._views.aims_at(request.selection.positions[slots["source"]])
            aims[slots["captured"] >= 0] = 0
            tables = map(self._constant, (aims, mixing, levels))
            run = self._on_gpu if self._device.gpu else self._on_cpu
            run([*shared, *tables], target, bad_output.reshape(1), interior)
            for slot in np.flatnonzero(slots["captured"] >= 0):
                camera = frame.cameras[slots["captured"][slot]][frame.top :, frame.left :]
                self._device.ops.copy(
                    camera[: target.shape[1], : target.shape[2]], target[int(slot)]
                )

    def _maps(self, inputs: dict[str, Any], request: Request) -> list[Any]:
        """With their planes last. On a CPU, they are copied if they are not laid out so."""
        maps = [
            inputs[self._whole[name]].transpose(0, 2, 3, 1) for name in ("surface", "seeds", "fine")
        ]
        if self._device.gpu:
            return maps
        if self._woven is None or self._woven[0]() is not request:
            self._woven = None
            with ThreadPoolExecutor(2) as pool:
                woven = list(pool.map(lambda each: np.ascontiguousarray(each, np.float32), maps))
            self._woven = weakref.ref(request), woven
        return self._woven[1]

    def _constant(self, values: NDArray[Any]) -> Any:
        return self._table(values.tobytes(), values.shape) if self._device.gpu else values

    def _uploaded(self, data: bytes, shape: tuple[int, ...]) -> Any:
        self._device.wait()  # the table that this one evicts may still be read
        return _cuda().to_device(np.frombuffer(data, np.float32).reshape(shape).copy())

    def _on_cpu(self, arguments: list[Any], target: NDArray[Any], flag: Any, box: Box) -> None:
        arguments = [np.asarray(each, np.float32) for each in arguments]

        def draw(start: int) -> None:
            rows = target[:, start : start + ROWS_A_TASK]
            made = (
                np.zeros(rows.shape, np.float32) if rows.dtype == np.float16 else rows
            )  # Numba has no float16
            self._views.draw_rows(*arguments, made, flag, box.rows.start + start, box.columns.start)
            if made is not rows:
                rows[...] = made

        with ThreadPoolExecutor(_cores()) as pool, np.errstate(all="ignore"):
            list(pool.map(draw, range(0, target.shape[1], ROWS_A_TASK)))

    def _on_gpu(self, arguments: list[Any], target: DeviceArray, flag: Any, box: Box) -> None:
        cuda, (across, down), (count, rows, columns) = _cuda(), self._views.BLOCK, target.shape[:3]
        grid = count, -(-columns // across), -(-rows // down)
        flag = DeviceArray.at(flag.pointer, [1], np.dtype(np.int32))
        try:
            stream = cuda.external_stream(int(self._device.stream))  # type: ignore[attr-defined]
            arrays = [cuda.as_cuda_array(each, sync=False) for each in (*arguments, target, flag)]
            self._views.gpu_kernel()[grid, (across, down), stream](
                *arrays, box.rows.start, box.columns.start
            )
        except Exception as error:  # Numba's errors share no base
            raise Error(
                f"Numba cannot run the views kernel ({brief(error)}). Reinstall numba-cuda."
            ) from error


def _cuda() -> Any:
    cuda = importlib.import_module("numba.cuda")
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
    return cuda


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
