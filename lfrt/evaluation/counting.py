"""A frame's launches on the `torch` back end, with no GPU.

The runtime itself runs the frame, on a device that has no memory and only lists what it is given.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.cache import COMPILER_CACHES, library_caches
from lfrt.core.precisions import PRECISIONS
from lfrt.evaluation.cards import Card
from lfrt.kernels.compiler import compile_kernel
from lfrt.kernels.launcher import BLOCK, PEAK_ROWS, Launch, Launcher
from lfrt.kernels.machine_code import MachineCode, disassembled
from lfrt.kernels.ops import gpu_ops
from lfrt.runtime.backends.base import Backend, Tensors
from lfrt.runtime.backends.pytorch import counting, fused, triton_code
from lfrt.runtime.backends.pytorch.backend import Torch
from lfrt.runtime.backends.pytorch.counting import Work
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Report
from lfrt.runtime.devices.cuda import FREE_MEMORY_SHARE, Cuda
from lfrt.runtime.devices.host import Host, HostJob
from lfrt.runtime.engine import Engine
from lfrt.runtime.fallbacks import Runner
from lfrt.runtime.request import Request

FIRST_ADDRESS = 2**40
LOOP_TRIPS = {"count_levels": (PEAK_ROWS,)}  # the other CUDA kernels' loops are unrolled
MOST_SPILLED_BYTES = 32


def reads_machine_code() -> bool:
    return all(map(find_spec, ("triton", "cuda")))


def counted_launches(
    bundle: Bundle, precision: str, height: int, width: int, card: Card
) -> Counter[tuple[str, Work]]:
    """How often each phase launches each kernel, from uint8 RGB on the device to all views."""
    device = _CountingDevice(card)
    kinds = [_CountingTorch] * len(bundle.manifest.stages)
    description = bundle.manifest.description
    frames = device.empty([*description.grid.cameras, height, width, 3], np.uint8)
    images = {
        port.name: device.empty([height * port.scale, width * port.scale], np.float32)
        if port.colour == "map"
        else device.empty([height * port.scale, width * port.scale, 3], np.uint8)
        for port in description.inputs[1:]
    }
    graph = StageBackends(bundle, kinds, PRECISIONS[precision], device, use_kernel=True)
    with Engine([graph]) as engine, library_caches(COMPILER_CACHES):
        engine(frames, images=images)
    return device.launches


class _CountingDevice(Host):
    name = "cuda:0"
    group_pixels = Cuda.group_pixels

    def __init__(self, card: Card) -> None:
        self.card = card
        self.gpu: Any = SimpleNamespace(name="no GPU", empty=self.empty)
        self.ops = gpu_ops(Launcher(lambda launch: self.unmarked.append(_cuda_work(launch, card))))
        self.launches: Counter[tuple[str, Work]] = Counter()
        self.unmarked: list[Work] = []  # launches of the phase under way
        self._next_address = FIRST_ADDRESS

    def default_memory_limit(self) -> int:
        return int(self.card.gigabytes * 1e9 * FREE_MEMORY_SHARE)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        array = DeviceArray.at(self._next_address, shape, dtype)
        self._next_address += FIRST_ADDRESS
        return array

    def begin(
        self, request: Request, window: tuple[int, int], record: Callable[[Report], None]
    ) -> HostJob:
        self.unmarked.clear()  # making the workspace is no part of a frame
        return _CountingJob(request, record, self)


class _CountingJob(HostJob):
    def __init__(
        self, request: Request, record: Callable[[Report], None], device: _CountingDevice
    ) -> None:
        super().__init__(request, record)
        self._device = device
        self.bad_input = self.bad_output = device.empty([1], np.int32)

    def readable(self, values: NDArray[Any]) -> Array:
        return self._device.empty(values.shape, values.dtype)

    def watch(self, means: Mapping[str, Array]) -> None:
        for mean in means.values():
            self._device.ops.copy(mean, mean)
        self.mark("out")

    def mark(self, phase: str) -> None:
        self._device.launches.update((phase, work) for work in self._device.unmarked)
        self._device.unmarked.clear()

    def finish(self) -> Report:
        return Report({}, False, False, {})


class _CountingTorch(Backend):
    name = Torch.name
    channels_last = Torch.channels_last
    memory_use = Torch.memory_use
    device: _CountingDevice

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Runner]]:
        runners: list[Runner] = []
        for model, arrays in zip(self.models, stages, strict=True):
            tensors = {name: _tensor_like(array) for name, array in arrays.items()}
            works = counting.count_launches(model, tensors, partial(_triton_work, self.device.card))
            runners.append(partial(self.device.unmarked.extend, works))
        yield runners

    def close(self) -> None:
        """It holds nothing."""


def _tensor_like(array: Array) -> torch.Tensor:
    """Its memory is never touched, and so never really allocated."""
    strides = [stride // array.dtype.itemsize for stride in array.strides]
    return torch.empty_strided(array.shape, strides, dtype=getattr(torch, array.dtype.name))


@cache
def cuda_machine_code(source: str, kernel: str, architecture: int) -> MachineCode:
    compiled = compile_kernel(source, kernel, architecture)
    return disassembled(compiled.cubin, compiled.symbol.decode())


def _cuda_work(launch: Launch, card: Card) -> Work:
    name = launch.kernel.partition("<")[0]
    work = Work(f"lfrt {name}", launch.bytes, launch.l2_bytes or launch.bytes)
    if not reads_machine_code():
        return work
    code = cuda_machine_code(launch.source, launch.kernel, card.architecture)
    threads = launch.threads or BLOCK * int(np.prod(launch.grid))
    return work._replace(instructions=threads * code.executed(LOOP_TRIPS.get(name, ())))


def _triton_work(card: Card, launch_with: Callable[[fused.Tuning], fused.TritonLaunch]) -> Work:
    """In the first tuning that suits the card. On a GPU, a measurement decides."""
    instructions = 0
    for tuning in fused.TUNINGS:
        launch = launch_with(tuning)
        if not reads_machine_code():
            break
        code, shared_bytes = triton_code.machine_code(launch, card.architecture)
        threads = launch.programs * tuning.warps * triton_code.WARP
        instructions = threads * code.executed(launch.trips)
        if shared_bytes <= 1024 * card.shared_kilobytes and code.stack_bytes <= MOST_SPILLED_BYTES:
            break
    name = f"lfrt {launch.kernel}"
    return Work(name, launch.bytes, launch.l2_bytes, launch.flops, instructions=instructions)
