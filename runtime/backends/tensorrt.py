"""TensorRT engines, executed on the runtime's stream and replayed as CUDA graphs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lfrt.core.errors import Error, OutOfMemoryError
from lfrt.runtime import cache
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.backends.base import ALLOCATION_FAILURES, Backend, LayerTime, Program, Tensors
from lfrt.runtime.bundle.folder import ENGINES, Bundle
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.tiling.planner import MemoryUse

KERNELS_SUFFIX = ".kernels"


class _Engine(NamedTuple):
    """TensorRT does not keep a context's settings or cache alive, so this does."""

    engine: Any
    setting: Any
    kernels: Any  # RTX's runtime cache
    key: cache.Key


class TensorRT(Backend):
    name = "tensorrt"
    device: Cuda

    def __init__(self, bundle: Bundle, precision: str, device: Cuda, stages: Sequence[int]) -> None:
        super().__init__(bundle, precision, device, stages)
        self._library = builder.library()
        self._rtx = self._library.name == builder.RTX
        limits = (builder.largest_window(bundle.manifest, stage, self._rtx) for stage in stages)
        self.memory_use = MemoryUse(largest_windows=tuple(limits))
        with self.failures_as_errors():
            self._runtime = self._library.trt.Runtime(self._library.logger)
        self._engines = self.for_each_stage(self._engine)

    def _engine(self, stage: int, model: bytes) -> _Engine:
        key = builder.key_for_gpu(self.bundle.manifest, stage, model, self.device.gpu)
        data = cache.lookup(self.bundle.path / ENGINES, key, builder.SUFFIX) or cache.cached(
            key, builder.SUFFIX, partial(builder.build_for, key, model)
        )
        engine = self._checked(self._runtime.deserialize_cuda_engine(data), "load an engine")
        trt, key = self._library.trt, {**key, "gpu": self.device.gpu.name}
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._rtx:
            return _Engine(engine, strategy, None, key)
        # RTX compiles kernels for each shape, and so captures its own graphs.
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(strategy)
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager
        kernels = config.create_runtime_cache()
        if stored := cache.lookup(cache.cache_folder(), key, KERNELS_SUFFIX):
            kernels.deserialize(stored)  # it refuses what another driver made, and stays empty
        self._checked(config.set_runtime_cache(kernels), "take a runtime cache")
        return _Engine(engine, config, kernels, key)

    def _checked(self, result: Any, action: str) -> Any:
        """TensorRT reports a failure as None or False, and its reason in the log."""
        if result is None or result is False:
            reason = self._library.last_error()
            if any(words in reason.lower() for words in (*ALLOCATION_FAILURES, "outofmemory")):
                raise OutOfMemoryError("TensorRT is out of memory.")
            raise Error(f"TensorRT could not {action} ({reason}). Choose another back end.")
        return result

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Program]]:
        device = self.device
        with ExitStack() as resources:
            contexts = [self._context(*pair) for pair in zip(self._engines, stages, strict=True)]
            resources.callback(device.free, self._lend_memory(contexts))
            programs: list[Program] = []
            for context in contexts:
                enqueue = partial(self._enqueue, context)
                enqueue()  # the first run after a change of shape cannot be captured
                device.wait()
                if self._rtx:
                    programs.append(enqueue)
                    continue
                graph = device.gpu.capture(device.stream, enqueue)
                resources.callback(device.gpu.call, "cuGraphExecDestroy", graph)
                programs.append(partial(device.gpu.call, "cuGraphLaunch", graph, device.stream))
            for each in self._engines if self._rtx else ():
                data = bytes(each.kernels.serialize())
                if data != cache.lookup(cache.cache_folder(), each.key, KERNELS_SUFFIX):
                    cache.replace(each.key, KERNELS_SUFFIX, data)
            yield programs

    def _lend_memory(self, contexts: Sequence[Any]) -> Any:
        """The stages run one after another, so they share their working memory.

        These shapes need less than an engine's largest, but a version may insist on that.
        """
        for_shapes = max(context.update_device_memory_size_for_shapes() for context in contexts)
        for size in (for_shapes, max(each.engine.device_memory_size_v2 for each in self._engines)):
            memory = self.device.empty([size], np.uint8)
            self._library.messages.clear()
            for context in contexts:
                context.set_device_memory(memory.pointer, size)
            if not self._library.logged("ERROR"):
                break
            self.device.free(memory)
        self._checked(not self._library.logged("ERROR"), "take its working memory")
        return memory

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        times: list[LayerTime] = []

        class Profiler(self._library.trt.IProfiler):  # type: ignore[misc,name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times.append(LayerTime(name, milliseconds))

        context = self._context(self._engines[index], tensors)
        memory = self._lend_memory([context])
        try:
            self._enqueue(context)
            context.profiler = Profiler()
            self._enqueue(context)
        finally:
            self.device.free(memory)
        return times

    def _context(self, loaded: _Engine, tensors: Tensors) -> Any:
        trt, engine = self._library.trt, loaded.engine
        context = self._checked(engine.create_execution_context(loaded.setting), "create a context")
        for name, array in tensors.items():
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._checked(context.set_input_shape(name, array.shape), f"take {array.shape}")
            self._checked(context.set_tensor_address(name, array.pointer), f"bind {name}")
        return context

    def _enqueue(self, context: Any) -> None:
        self._checked(context.execute_async_v3(self.device.stream), "run")

    def close(self) -> None:
        self._engines.clear()
