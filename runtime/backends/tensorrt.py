"""TensorRT engines, executed on the runtime's stream and replayed as CUDA graphs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lfrt.core import cache
from lfrt.core.arrays import Array, address_of
from lfrt.core.errors import Error, OutOfMemoryError
from lfrt.core.precisions import Precision
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.backends.base import Backend, LayerTime, Tensors
from lfrt.runtime.bundle.folder import ENGINES, Bundle
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.fallbacks import CUDA_GRAPHS, Runner, is_out_of_memory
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

    def __init__(
        self, bundle: Bundle, precision: Precision, device: Cuda, stages: Sequence[int]
    ) -> None:
        super().__init__(bundle, precision, device, stages)
        self._library = builder.library()
        self._rtx = self._library.name == builder.RTX
        limits = (builder.window_limit(bundle.manifest, stage, self._rtx) for stage in stages)
        self.memory_use = MemoryUse(largest_windows=tuple(limits))
        with self.failures_as_errors():
            self._runtime = self._library.trt.Runtime(self._library.logger)
        self._engines = self.for_each_stage(self._engine)

    def _engine(self, stage: int, model: bytes, shapes: builder.Shapes | None = None) -> _Engine:
        """For the usual range of sizes, or else for just these `shapes`."""
        key = builder.key_for_gpu(self.bundle.manifest, stage, model, self.device.gpu, shapes)
        data = cache.lookup(self.bundle.path / ENGINES, key, builder.SUFFIX) or cache.cached(
            key, builder.SUFFIX, partial(builder.build_for, key, model)
        )
        engine = self._checked(self._runtime.deserialize_cuda_engine(data), "load an engine")
        trt = self._library.trt
        key = {**key, "gpu": self.device.gpu.name}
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
            if is_out_of_memory(reason):
                raise OutOfMemoryError("TensorRT is out of memory.")
            raise Error(f"TensorRT could not {action} ({reason}). Choose another back end.")
        return result

    def _engine_for(self, index: int, tensors: Tensors) -> _Engine:
        """A tensor of the whole frame cannot be tiled, so a large one gets an engine of its own."""
        usual = self._engines[index]
        ranges = usual.key["config"]["shapes"]
        shapes = {name: list(tensors[name].shape) for name in ranges}
        if all(np.all(np.less_equal(shapes[name], ranges[name][-1])) for name in ranges):
            return usual
        with self.failures_as_errors():
            return self._engine(self.stages[index], self.models[index], shapes)

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Runner]]:
        engines = [self._engine_for(index, tensors) for index, tensors in enumerate(stages)]
        with ExitStack() as resources:
            contexts = [self._context(*pair) for pair in zip(engines, stages, strict=True)]
            resources.callback(self.device.free, self._lend_memory(engines, contexts))
            runners: list[Runner] = []
            for context in contexts:
                enqueue = partial(self._enqueue, context)
                enqueue()  # the first run after a change of shape cannot be captured
                self.device.wait()
                runners.append(enqueue if self._rtx else self._captured(enqueue, resources))
            for loaded in engines if self._rtx else ():
                data = bytes(loaded.kernels.serialize())
                if data != cache.lookup(cache.cache_folder(), loaded.key, KERNELS_SUFFIX):
                    cache.replace(loaded.key, KERNELS_SUFFIX, data)
            yield runners

    def _captured(self, enqueue: Runner, resources: ExitStack) -> Runner:
        gpu = self.device.gpu
        stream = self.device.stream
        with self.fallbacks.attempt(CUDA_GRAPHS):
            graph = gpu.capture(stream, enqueue)
            resources.callback(gpu.call, "cuGraphExecDestroy", graph)
            replay = partial(gpu.call, "cuGraphLaunch", graph, stream)
            return self.fallbacks.guarded(CUDA_GRAPHS, replay, enqueue)
        return enqueue

    def _lend_memory(self, engines: Sequence[_Engine], contexts: Sequence[Any]) -> Array:
        """The stages run one after another, so they share their working memory.

        These shapes need less than an engine's largest, but a version may insist on that.
        """
        for_shapes = max(context.update_device_memory_size_for_shapes() for context in contexts)
        for size in (for_shapes, max(loaded.engine.device_memory_size_v2 for loaded in engines)):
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

        engine = self._engine_for(index, tensors)
        context = self._context(engine, tensors)
        memory = self._lend_memory([engine], [context])
        try:
            self._enqueue(context)
            context.profiler = Profiler()
            self._enqueue(context)
        finally:
            self.device.free(memory)
        return times

    def _context(self, loaded: _Engine, tensors: Tensors) -> Any:
        trt = self._library.trt
        engine = loaded.engine
        context = self._checked(engine.create_execution_context(loaded.setting), "create a context")
        for name, array in tensors.items():
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._checked(context.set_input_shape(name, array.shape), f"take {array.shape}")
            self._checked(context.set_tensor_address(name, address_of(array)), f"bind {name}")
        return context

    def _enqueue(self, context: Any) -> None:
        self._checked(context.execute_async_v3(self.device.stream), "run")

    def close(self) -> None:
        self._engines.clear()
