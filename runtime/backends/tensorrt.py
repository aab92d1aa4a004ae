"""TensorRT engines, executed on the runtime's stream and replayed as CUDA graphs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from lfrt.core.errors import Error, OutOfMemoryError
from lfrt.runtime import cache
from lfrt.runtime.backends import tensorrt_builder as builder
from lfrt.runtime.backends.base import ALLOCATION_FAILURES, Backend, Program, Tensors
from lfrt.runtime.bundle.folder import ENGINES, Bundle
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.tiling.planner import Appetite


class TensorRT(Backend):
    name = "tensorrt"
    device: Cuda

    def __init__(self, bundle: Bundle, precision: str, device: Cuda) -> None:
        super().__init__(bundle, precision, device)
        self._library = builder.library()
        limits = (builder.largest_window(bundle.manifest, i) for i in range(len(self.models)))
        self.appetite = Appetite(largest_windows=tuple(limits))
        self._engines = []
        with self.failures_as_errors():
            self._runtime = self._library.trt.Runtime(self._library.logger)
            for stage, model in enumerate(self.models):
                key = builder.key_for_gpu(bundle.manifest, stage, model, device.gpu)
                data = cache.lookup(bundle.path / ENGINES, key, builder.SUFFIX) or cache.cached(
                    key, builder.SUFFIX, partial(builder.build_for, key, model)
                )
                engine = self._runtime.deserialize_cuda_engine(data)
                self._engines.append(self._checked(engine, "load an engine"))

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
            # The stages run one after another, so they share their working memory.
            size = max(context.update_device_memory_size_for_shapes() for context in contexts)
            memory = device.empty([size], np.uint8)
            resources.callback(device.free, memory)
            programs: list[Program] = []
            for context in contexts:
                context.set_device_memory(memory.pointer, size)
                enqueue = partial(self._enqueue, context)
                enqueue()  # the first run after a change of shape cannot be captured
                device.wait()
                if self._library.name == builder.RTX:
                    programs.append(enqueue)
                    continue
                graph = device.gpu.capture(device.stream, enqueue)
                resources.callback(device.gpu.call, "cuGraphExecDestroy", graph)
                programs.append(partial(device.gpu.call, "cuGraphLaunch", graph, device.stream))
            yield programs

    def _context(self, engine: Any, tensors: Tensors) -> Any:
        trt = self._library.trt
        setting = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if self._library.name == builder.RTX:
            # RTX compiles kernels for each shape, and so captures its own graphs.
            strategy, setting = setting, engine.create_runtime_config()
            setting.set_execution_context_allocation_strategy(strategy)
            setting.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            setting.dynamic_shapes_kernel_specialization_strategy = eager
        context = self._checked(engine.create_execution_context(setting), "create a context")
        for name, array in tensors.items():
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._checked(context.set_input_shape(name, array.shape), f"take {array.shape}")
            self._checked(context.set_tensor_address(name, array.pointer), f"bind {name}")
        return context

    def _enqueue(self, context: Any) -> None:
        self._checked(context.execute_async_v3(self.device.stream), "run")

    def close(self) -> None:
        self._engines.clear()
