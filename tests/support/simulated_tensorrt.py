"""A stand-in for TensorRT's runtime on the simulated GPU. ONNX Runtime does the arithmetic.

It enforces the rules that NVIDIA documents for each call.
"""

import json
from types import SimpleNamespace

import onnxruntime as ort

from lfrt.core.arrays import array_at

MAGIC = b"simulated engine"
ALIGNMENT = 256
DTYPES = {"tensor(float)": "float32", "tensor(float16)": "float16"}


class SimulatedTensorRT:
    """The module. Its enumerations and logger are those of the real TensorRT-RTX."""

    cache_reads = 0

    def __init__(self, gpu, real, name="tensorrt", version="10.16.0"):
        self.gpu, self._real, self.__name__, self.__version__ = gpu, real, name, version
        self.builds = self.enqueues = self.loads = 0
        self.fail_at_enqueue = None
        self.distortion = 0.0
        self.needs_largest_memory = False

    def __getattr__(self, name):
        return getattr(self._real, name)

    def build(self, model, config):
        self.builds += 1
        return MAGIC + json.dumps(config.shapes).encode() + b"\n" + model

    def Runtime(self, logger):
        self.gpu.assert_context()
        self.logger = logger
        return SimpleNamespace(deserialize_cuda_engine=lambda data: Engine(self, data))


class Engine:
    def __init__(self, trt, data):
        assert data.startswith(MAGIC), "the real library may crash on a foreign engine"
        trt.loads += 1
        profile, model = data.removeprefix(MAGIC).split(b"\n", 1)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.trt, self.profile = trt, json.loads(profile)
        self.device_memory_size_v2 = 2**22
        self.session = ort.InferenceSession(model, options)

    def get_tensor_mode(self, name):
        return self.trt.TensorIOMode.INPUT if name in self.profile else self.trt.TensorIOMode.OUTPUT

    def create_runtime_config(self):
        return RuntimeConfig()

    def create_execution_context(self, setting):
        strategy = getattr(setting, "strategy", setting)
        assert strategy == self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return Context(self)


class RuntimeCache:
    def serialize(self):
        return b"compiled kernels"

    def deserialize(self, data):
        SimulatedTensorRT.cache_reads += data == self.serialize()


class RuntimeConfig:
    __slots__ = ("cuda_graph_strategy", "dynamic_shapes_kernel_specialization_strategy", "strategy")

    def create_runtime_cache(self):
        return RuntimeCache()

    def set_runtime_cache(self, cache):
        return isinstance(cache, RuntimeCache)

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy


class Context:
    def __init__(self, engine):
        self.engine, self.trt = engine, engine.trt
        self.shapes, self.addresses, self.memory, self.has_run = {}, {}, None, False

    profiler = None

    def set_input_shape(self, name, shape):
        least, _, largest = self.engine.profile[name]
        self.shapes[name] = shape
        return all(a <= n <= b for a, n, b in zip(least, shape, largest, strict=True))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % ALIGNMENT == 0

    def update_device_memory_size_for_shapes(self):
        assert self.shapes.keys() == self.engine.profile.keys()
        return 64 * max(shape[-1] * shape[-2] for shape in self.shapes.values())

    def set_device_memory(self, address, size):
        assert address % ALIGNMENT == 0
        assert size >= self.update_device_memory_size_for_shapes()
        if self.trt.needs_largest_memory and size < self.engine.device_memory_size_v2:
            self.trt.logger.log(self.trt.ILogger.Severity.ERROR, "The memory is too small.")
        else:
            self.memory = address

    def execute_async_v3(self, stream):
        trt = self.trt
        trt.gpu.assert_context()
        assert self.memory
        assert stream > 2, "the default streams make TensorRT synchronise"
        assert self.has_run or stream not in trt.gpu.capturing
        self.has_run = True
        trt.enqueues += 1
        if self.profiler:
            self.profiler.report_layer_time("simulated layer", 1.0)
        if trt.enqueues == trt.fail_at_enqueue:
            trt.logger.log(trt.ILogger.Severity.ERROR, "Cuda Runtime (out of memory)")
            return False
        trt.gpu.enqueue(stream, self._run, [self.memory, *self.addresses.values()])
        return True

    def _run(self):
        session = self.engine.session
        feeds = {
            each.name: array_at(
                self.addresses[each.name], self.shapes[each.name], DTYPES[each.type]
            )
            for each in session.get_inputs()
        }
        for each, value in zip(session.get_outputs(), session.run(None, feeds), strict=True):
            target = array_at(self.addresses[each.name], value.shape, value.dtype)
            target[...] = value + self.trt.distortion
