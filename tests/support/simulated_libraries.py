"""Stand-ins for how Numba and PyTorch reach a GPU. The work runs on the CPU, in stream order."""

from contextlib import nullcontext

import numpy as np
import torch

from lfrt.kernels.arrays import DeviceArray
from lfrt.runtime.backends.pytorch.backend import OnCpu


class _OnHost:
    def __init__(self, array):
        described = array.__cuda_array_interface__
        self.__array_interface__ = {
            key: described[key] for key in ("shape", "typestr", "data", "strides", "version")
        }


def on_host(array):
    return np.asarray(_OnHost(array)) if isinstance(array, DeviceArray) else array


class SimulatedNumba:
    """Both `numba.cuda` and the compiled kernel."""

    external_stream = int

    def __init__(self, gpu):
        self.gpu = gpu

    def to_device(self, array):
        return array

    def as_cuda_array(self, array, sync):
        return on_host(array)

    def __getitem__(self, launch):
        from lfrt.kernels import views

        (count, across, down), block, stream = launch

        def run(*arguments):
            *read, target, flag, top, left = arguments
            assert (
                count,
                across * block[0] >= target.shape[2],
                down * block[1] >= target.shape[1],
            ) == (len(target), True, True)

            def work():
                views.draw_rows(
                    *(np.ascontiguousarray(each, np.float32) for each in read),
                    target,
                    flag,
                    top,
                    left,
                )

            self.gpu.enqueue(stream, work)

        return run


class SimulatedTorch(OnCpu):
    def __init__(self, gpu, device):
        self._gpu, self._device = gpu, device

    def tensor(self, array):
        self.wait()
        return torch.as_tensor(on_host(array))

    def current(self):
        return nullcontext()

    def captured(self, program):
        return lambda: self._gpu.enqueue(self._device.stream, torch.no_grad()(program))

    def wait(self):
        self._device.wait()
