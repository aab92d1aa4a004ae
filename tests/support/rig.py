"""A GPU for the tests, simulated or real, with what a camera pipeline would do on it."""

import numpy as np

import lfrt
from lfrt.core.arrays import array_at
from lfrt.kernels import driver
from lfrt.kernels.compiler import compile_kernel
from lfrt.kernels.launcher import Launcher
from lfrt.runtime.backends import tensorrt_builder

REHEARSAL = "LFRT_REHEARSAL"  # when it is set, the tests for a real GPU get a simulated one


class Rig:
    def __init__(self, simulation=None, trt=None):
        self.simulation, self.trt = simulation, trt
        self.gpu = driver.open_gpu(0)
        with self.gpu.current():
            self.stream = self.gpu.new_stream()
        self.ops = Launcher(lambda launch: self.gpu.launch(launch, self.stream))

    def load(self, model, **settings):
        """Compiling is slow, so only the tests that are about it ask for it."""
        usual = {"device": "cuda", "precision": "fp32", "compile": False}
        return lfrt.load(model, **usual | settings)

    def empty(self, shape, dtype):
        with self.gpu.current():
            return self.gpu.empty(shape, dtype)

    def wait(self):
        with self.gpu.current():
            self.gpu.call("cuStreamSynchronize", self.stream)

    def copy(self, source, target):
        with self.gpu.current():
            self.ops.copy(source, target)

    def delay(self):
        """Keep the caller's stream busy. Simulated work is always as late as it can be."""
        if not self.simulation:
            self._ballast = self.empty([2**14, 2**14], np.float32)
            with self.gpu.current():
                for _ in range(200):
                    self.ops.fill(self._ballast, 0)

    def upload(self, array):
        result = self.empty(array.shape, array.dtype)
        with self.gpu.current():
            pinned = self.gpu.empty(array.shape, array.dtype, pinned=True)
            array_at(pinned.pointer, array.shape, array.dtype)[...] = array
            self.gpu.call(
                "cuMemcpyHtoDAsync", result.pointer, pinned.pointer, array.nbytes, self.stream
            )
        self.wait()
        return result

    def download(self, array):
        """A dense array, after the caller's stream and nothing else."""
        with self.gpu.current():
            pinned = self.gpu.empty(array.shape, array.dtype, pinned=True)
            self.gpu.call(
                "cuMemcpyDtoHAsync", pinned.pointer, array.pointer, array.nbytes, self.stream
            )
        self.wait()
        return array_at(pinned.pointer, array.shape, array.dtype).copy()

    def free_memory(self):
        with self.gpu.current():
            return self.gpu.free_memory()


def ours_win(backend, program):
    """In place of a timing. Triton's interpreter would lose every race, and so never be tried."""
    from lfrt.runtime.backends.pytorch.interpreter import Specialised

    program()
    return 1 if isinstance(program, Specialised) else 2


def simulate(monkeypatch, real_tensorrt, torch_too=False, **tensorrt):
    from tests.support.simulated_gpu import SimulatedDriver
    from tests.support.simulated_libraries import SimulatedTorch, run_triton
    from tests.support.simulated_tensorrt import SimulatedTensorRT

    simulation = SimulatedDriver(check_arguments=not driver.gpu_count())
    trt = SimulatedTensorRT(simulation, real_tensorrt, **tensorrt)

    def compile_and_note(source, kernel, architecture):
        compiled = compile_kernel(source, kernel, architecture)
        simulation.kernels[compiled.symbol] = source, kernel
        return compiled

    def library(*names):
        simulated = tensorrt_builder.Library(trt)
        simulated.build = trt.build
        return simulated

    monkeypatch.setattr(driver, "bindings", lambda: simulation)
    monkeypatch.setattr(driver, "compile_kernel", compile_and_note)
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    if torch_too:
        monkeypatch.setattr(
            "lfrt.runtime.backends.pytorch.backend.OnGpu",
            lambda device: SimulatedTorch(simulation, device),
        )
        monkeypatch.setattr("lfrt.runtime.backends.pytorch.fused.run", run_triton)
        monkeypatch.setattr("lfrt.runtime.backends.pytorch.backend.Torch._seconds", ours_win)
    if real_tensorrt:
        monkeypatch.setattr(tensorrt_builder, "library", library)
    driver.open_gpu.cache_clear()
    return Rig(simulation, trt)
