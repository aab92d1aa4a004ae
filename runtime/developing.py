"""The first pass of a frame that has a pixel format or a rig: its buffers become plain pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lfrt.kernels.buffers import Correction
from lfrt.runtime.devices.base import Device, Job, phase
from lfrt.runtime.request import Request


class Developer:
    """It owns the pixels, which every later pass of the frame reads in place of the caller's."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.pixels: Any = None  # (cameras, H, W, C) of the last frame, as they are stored
        self._offsets: Any = None
        self._samples: Any = None

    def prepared(self, request: Request) -> Request:
        first = request.cameras[0]
        shape = (len(request.cameras), *first.shape)
        if self.pixels is None or (self.pixels.shape, self.pixels.dtype) != (shape, first.dtype):
            self.close()
            self.pixels = self._device.empty(shape, first.dtype)
        order: Sequence[int] = range(shape[0])
        if request.rig:
            from lfrt.core.orientation import ORIENTATIONS  # with OpenCV, which a rig has imported

            order = (
                ORIENTATIONS[request.rig.orientation]
                .apply(np.arange(4).reshape(2, 2))
                .ravel()
                .tolist()
            )
        return replace(request, cameras=[self.pixels[camera] for camera in order])

    def run(self, request: Request, job: Job) -> None:
        ops = self._device.ops
        with phase(job, "in"):
            if request.rig and self._device.gpu and self._offsets is None:
                self._samples = self._device.empty([*request.size, 4], np.float32)
                self._offsets = self._device.empty(request.rig.offsets.shape, np.float32)
                ops.copy(job.on_device("rig", request.rig.offsets), self._offsets)
            for camera, raw in enumerate(request.raws):
                planes = [
                    job.on_device(f"plane {camera} {n}", plane)
                    for n, plane in enumerate(raw.planes)
                ]
                correction = Correction(request.rig, camera) if request.rig else None
                if correction and self._device.gpu:
                    correction = correction._replace(
                        offsets=self._offsets[camera], samples=self._samples
                    )
                ops.develop(raw._replace(planes=planes), correction, self.pixels[camera])

    def close(self) -> None:
        for array in (self.pixels, self._offsets, self._samples):
            if array is not None:
                self._device.free(array)
        self.pixels = self._offsets = self._samples = None
