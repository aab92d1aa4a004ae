"""Stand-ins for how PyTorch and Triton reach a GPU. The work runs on the CPU, in stream order."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from lfrt.core.arrays import DeviceArray
from lfrt.runtime.backends.pytorch import triton_code
from lfrt.runtime.backends.pytorch.backend import OnCpu

H100, H100_SHARED_BYTES = 90, 227 * 1024


def on_host(array):
    if not isinstance(array, DeviceArray):
        return array
    return np.asarray(SimpleNamespace(__array_interface__=array.__cuda_array_interface__))


class SimulatedTorch(OnCpu):
    """It claims a GPU, so the back end takes a GPU's thresholds, forms and kernels."""

    gpu = "Simulated GPU"

    def __init__(self, driver, device):
        self._driver, self._device = driver, device

    def tensor(self, array):
        self.wait()
        return torch.as_tensor(on_host(array))

    def current(self):
        return nullcontext()

    def run(self, program):
        self.wait()
        program()

    def captured(self, program):
        self.run(program)
        return lambda: self._driver.enqueue(self._device.stream, torch.no_grad()(program))

    def wait(self):
        self._device.wait()


def run_triton(launch):
    """It is compiled as for an H100, and PyTorch then works out what it should give."""
    from triton.runtime.errors import OutOfResources

    _, shared_bytes = triton_code.machine_code(launch, H100)
    if shared_bytes > H100_SHARED_BYTES:
        raise OutOfResources(shared_bytes, H100_SHARED_BYTES, "shared memory")
    compute_triton(launch)


def compute_triton(launch):
    {"conv3x3": _conv3x3, "view_chain": _view_chain}[launch.kernel](launch)


def _conv3x3(launch):
    source, taps, projections, biases, terms, share, target, sums, slope, dilation = (
        launch.arguments[:10]
    )
    inputs, outputs = source.shape[1], target.shape[1]
    weight = taps[:, :inputs, :outputs].permute(2, 1, 0).unflatten(2, (3, 3)).float()
    result = functional.conv2d(source.float(), weight, biases[0, :outputs], 1, dilation, dilation)
    result = functional.leaky_relu(result, slope) + biases[1, :outputs, None, None]
    for index, term in enumerate(terms[:-1]):
        if index < len(projections):
            matrix = projections[index, :outputs, :outputs].float()
            term = torch.einsum("nihw,io->nohw", term.float(), matrix)
        result += term
    target.copy_(result)
    if launch.constants["POOL"]:
        sums.zero_()[:, 0, :outputs] = (result * share).sum((2, 3))


def _view_chain(launch):
    source, weights, biases, slopes, fusion, fusion_biases, target, _ = launch.arguments
    channels, layers = source.shape[1], len(slopes)
    weights = weights[..., :channels, :channels].float().reshape(layers, 4, 4, channels, channels)
    fusion = fusion[..., :channels, :channels].float().reshape(layers, 4, channels, channels)
    biases = biases[:, :channels].reshape(layers, 4, channels, 1, 1)
    x, total = source.float(), fusion_biases[:, :channels, None, None]
    for layer in range(layers):
        x = torch.einsum("vihw,mvio->mohw", x, weights[layer]) + biases[layer]
        x = functional.leaky_relu(x, slopes[layer].item())
        total = total + torch.einsum("vihw,vio->vohw", x, fusion[layer])
    target.copy_(total)
