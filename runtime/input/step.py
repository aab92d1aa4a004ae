"""The first step of a frame: conversion and the rig's correction, shrinking, and the scale."""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from lfrt.core.arrays import Array
from lfrt.core.conversion import RawFrame
from lfrt.kernels import twins
from lfrt.kernels.pixels import OCTAVES, Frame, Scale
from lfrt.runtime.devices.base import Device, FrameJob, phase
from lfrt.runtime.request import Request
from lfrt.runtime.zoom import shrunk_size


class InputStep:
    """It owns the converted pixels, which the rest of the frame reads in place of the caller's."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._arrays: dict[str, Array] = {}
        self._uploaded_offsets: object = None
        self._near: int | None = None  # which the later pairs of a row share
        # (cameras, H, W, C) of the last frame, in the grid's order.
        self.converted: Array | None = None

    def _array(self, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        held = self._arrays.get(name)
        if held is not None and (held.shape, held.dtype) != (shape, dtype):
            self._device.free(self._arrays.pop(name))
        if name not in self._arrays:
            self._arrays[name] = self._device.empty(shape, dtype)
        return self._arrays[name]

    def prepared(self, request: Request, zoom: int) -> Request:
        """As the rest of the frame sees it."""
        self.converted = None
        if request.raws:
            first = request.cameras[0]
            self.converted = self._array("pixels", (len(request.raws), *first.shape), first.dtype)
            request = replace(
                request, cameras=[self.converted[n] for n in range(len(request.raws))]
            )
        if zoom > 1:
            first = request.cameras[0]
            shape = len(request.cameras), *shrunk_size(request.size, zoom), first.shape[2]
            shrunk = self._array("shrunk", shape, first.dtype)
            cameras = [shrunk[n] for n in range(shape[0])]
            request = replace(request, cameras=cameras, zoom=zoom, originals=request.cameras)
        if request.colour.exposure:
            request = replace(request, scale=self._array("scale", (len(Scale._fields),)))
        return request

    def run(self, request: Request, job: FrameJob) -> Request:
        """`request` is the `prepared` one. It comes back with any `originals` on the device."""
        ops = self._device.ops
        with phase(job, "in"):
            for index, raw in enumerate(request.raws):
                planes = [job.on_device(f"plane {index} {n}", p) for n, p in enumerate(raw.planes)]
                target = request.full_size[index]
                ops.convert(raw._replace(planes=planes), target, *self._rig_arrays(raw, job))
            originals = [job.on_device(f"camera {n}", c) for n, c in enumerate(request.originals)]
            for original, camera in zip(originals, request.cameras, strict=False):
                ops.shrink(original, camera, request.zoom)
            if request.scale is not None:
                self._measure_scale(request, request.scale)
        return replace(request, originals=originals) if originals else request

    def _measure_scale(self, request: Request, scale: Array) -> None:
        ops = self._device.ops
        frame = Frame(request.cameras, request.colour, scale=scale)
        # It is made for a frame on the host too, since that may be a warm-up.
        histogram = self._array("histogram", (OCTAVES + 1,))
        if request.on_gpu:
            ops.measure_scale(frame, histogram)
        else:  # a frame on the host crosses to a GPU one tile at a time
            for index, value in enumerate(twins.measured_scale(frame)):
                ops.fill(scale[index : index + 1], value)

    def matched(self, request: Request, job: FrameJob) -> Request:
        """With a stereo pair's matches as its maps. They are always found on the CPU."""
        from lfrt.core.stereo import match  # OpenCV is slow to import

        with phase(job, "match"):
            pictures = [
                c if isinstance(c, np.ndarray) else self._device.read(c) for c in request.cameras
            ]
            matches = match(
                pictures[0], pictures[1], near=self._near if request.continues else None
            )
            self._near = matches.near if matches.is_near_clear else None
        return replace(request, maps=[plane[..., None] for plane in matches.planes()])

    def _rig_arrays(self, raw: RawFrame, job: FrameJob) -> list[Array]:
        """What a GPU needs to move this camera's pixels."""
        if raw.rig is None or self._device.gpu is None:
            return []
        offsets = self._array("offsets", raw.rig.offsets.shape)
        if self._uploaded_offsets is not raw.rig.offsets:
            on_host = np.asarray(raw.rig.offsets, np.float32)
            self._device.ops.copy(job.on_device("rig", on_host), offsets)
            self._uploaded_offsets = raw.rig.offsets
        return [offsets[raw.camera], self._array("samples", (*raw.rig.size, 4))]

    def close(self) -> None:
        while self._arrays:
            self._device.free(self._arrays.popitem()[1])
        self.converted = self._uploaded_offsets = None
