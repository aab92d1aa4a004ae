"""ONNX Runtime, on the CPU or through its CUDA provider."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from lfrt.core.arrays import address_of
from lfrt.core.errors import AbsentError, Error
from lfrt.core.precisions import BF16, Precision
from lfrt.runtime.backends.base import Backend, LayerTime, Tensors
from lfrt.runtime.backends.portable import with_old_sampling
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.bundle.manifest import UNSIGNED
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.fallbacks import Runner
from lfrt.runtime.tiling.planner import MemoryUse

CUDA_PROVIDER = "CUDAExecutionProvider"
FATAL_ONLY = 4  # failures reach the user as exceptions

Provider = str | tuple[str, dict[str, str]]  # its name, and any options


@cache
def _share_one_arena() -> None:
    """With an arena each, the stages' memory would add up, though only one runs at a time."""
    ort.disable_telemetry_events()
    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # Blocks are exactly as asked for, and a free one is not split for a much smaller tensor.
    arena = ort.OrtArenaCfg({"arena_extend_strategy": 1, "max_dead_bytes_per_chunk": 2**20})
    ort.create_and_register_allocator(cpu, arena)


def open_session(
    model: bytes, provider: Provider | None = None, profile: str = ""
) -> ort.InferenceSession:
    provider = provider or "CPUExecutionProvider"
    _share_one_arena()
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.enable_profiling = bool(profile)
    options.profile_file_prefix = profile
    # Left alone, it takes every core of the machine, even those that this process may not use.
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    options.intra_op_num_threads = 0 if allowed == os.cpu_count() else allowed
    options.enable_mem_pattern = False  # it would allocate the peak a second time
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the order the exporter measured
    options.add_session_config_entry("session.use_env_allocators", "1")
    # An idle stage's threads would otherwise spin on the cores that the next stage needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options, [provider], enable_fallback=False)


class OnnxRuntime(Backend):
    name = "onnxruntime"
    memory_use = MemoryUse(slack=1.5)

    def __init__(
        self, bundle: Bundle, precision: Precision, device: Device, stages: Sequence[int]
    ) -> None:
        super().__init__(bundle, precision, device, stages)
        if precision is BF16:
            raise Error("ONNX Runtime does not run BF16. Install the openvino extra, or use fp32.")
        self._gpu = device.gpu and device.gpu.index
        manifest = bundle.manifest
        has_unsigned = manifest.stage_file(UNSIGNED, 0) in manifest.files
        if precision.is_quantised and has_unsigned and self._gpu is None and _sums_bytes_exactly():
            self.models = self.read(UNSIGNED)
        self._provider = provider = _cuda_provider(device) if isinstance(device, Cuda) else None
        if provider:
            self.models = [with_old_sampling(model, valid=True)[0] for model in self.models]
        self._sessions = self.for_each_stage(lambda _, model: open_session(model, provider))
        if provider and any(s.get_providers()[0] != CUDA_PROVIDER for s in self._sessions):
            raise Error(
                "ONNX Runtime's CUDA provider did not start. Install the CUDA and cuDNN libraries "
                "that onnxruntime-gpu needs, or choose another back end."
            )

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Runner]]:
        # GPU arenas belong to one session each, so they hand their memory back after every run.
        options = ort.RunOptions()
        if self._gpu is not None and len(stages) > 1:
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._gpu}")
        try:
            yield [
                partial(self._run, session, tensors, options)
                for session, tensors in zip(self._sessions, stages, strict=True)
            ]
        finally:
            shrink_arena()

    def runner_for(self, model: bytes, tensors: Tensors) -> Runner:
        """For a piece of another back end's stage."""
        return partial(self._run, open_session(model), tensors)

    def _binding(self, session: ort.InferenceSession, tensors: Tensors) -> ort.IOBinding:
        binding = session.io_binding()
        outputs = {output.name for output in session.get_outputs()}
        for name, array in tensors.items():
            on_host = isinstance(array, np.ndarray)
            place = ("cpu", 0) if on_host else ("cuda", self._gpu)
            bind = binding.bind_output if name in outputs else binding.bind_input
            bind(name, *place, array.dtype.type, array.shape, address_of(array))
        return binding

    def _run(
        self, session: ort.InferenceSession, tensors: Tensors, options: ort.RunOptions | None = None
    ) -> None:
        # An input that a CPU node reads is copied off the GPU as it is bound, so bind every time.
        with self.failures_as_errors():
            session.run_with_iobinding(self._binding(session, tensors), options)

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        with tempfile.TemporaryDirectory() as folder:
            session = open_session(self.models[index], self._provider, profile=f"{folder}/run")
            for _ in range(2):
                self._run(session, tensors)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        sizes = ("activation_size", "parameter_size", "output_size")
        last_run = {
            event["name"]: LayerTime(
                f"{event['args']['op_name']} {event['name'].removesuffix('_kernel_time')}",
                event["dur"] / 1000,
                sum(int(event["args"].get(size, 0)) for size in sizes),
            )
            for event in events
            if event["name"].endswith("_kernel_time")
        }
        return list(last_run.values())

    def close(self) -> None:
        self._sessions.clear()


# The graph y = Identity(x), on one float.
SMALLEST_MODEL = bytes.fromhex(
    "08093a370a100a017812017922084964656e746974791201675a0f0a0178120a"
    "0a08080112040a020801620f0a0179120a0a08080112040a02080142021014"
)


# The graph y = MatMulInteger(a, b), of unsigned by signed bytes.
BYTE_PRODUCT = bytes.fromhex(
    "08093a3e0a180a01610a0162120179220d4d61744d756c496e74656765721201"
    "675a090a016112040a0208025a090a016212040a02080362090a017912040a02"
    "080642040a001014"
)


def _sums_bytes_exactly() -> bool:
    """On an x86 CPU without VNNI, the integer kernels clip each pair of products to 16 bits."""
    factors = {"a": np.full((8, 64), 255, np.uint8), "b": np.full((64, 8), 127, np.int8)}
    return bool((open_session(BYTE_PRODUCT).run(None, factors)[0] == 64 * 255 * 127).all())


def shrink_arena() -> None:
    """Hand the shared arena's free blocks back. ONNX Runtime does that only at the end of a run."""
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    open_session(SMALLEST_MODEL).run(None, {"x": np.zeros(1, np.float32)}, options)


def _cuda_provider(device: Cuda) -> Provider:
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise AbsentError(
            "This ONNX Runtime has no CUDA provider. "
            "Run `pip uninstall onnxruntime`, then `pip install onnxruntime-gpu`."
        )
    ort.preload_dlls()
    return CUDA_PROVIDER, {
        "device_id": str(device.gpu.index),
        "user_compute_stream": str(device.stream),
        "use_tf32": "0",
        "arena_extend_strategy": "kSameAsRequested",
        "cudnn_conv_use_max_workspace": "0",
    }
