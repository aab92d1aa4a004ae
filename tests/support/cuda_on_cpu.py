"""The shipped CUDA source, compiled by g++ and run on the CPU."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from lfrt.core.arrays import DeviceArray
from lfrt.kernels.compiler import source_text
from lfrt.kernels.launcher import BLOCK

HEADER = Path(__file__).with_suffix(".h")


class CpuKernel:
    def __init__(self, source, kernel, flags):
        entry = 'extern "C" int run(unsigned* grid, unsigned block, void* arguments) '
        entry += f"{{ return run_grid({kernel}, grid, block, arguments); }}"
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing"]
            command += [*flags, "-include", HEADER, "-xc++", "-", "-o", library]
            subprocess.run(command, input=source_text(source) + entry, text=True, check=True)
            self._run = ctypes.CDLL(library).run
        self.argument_bytes = self._run(None, 0, None)

    def __call__(self, grid, block, arguments):
        assert len(arguments) == self.argument_bytes
        assert all(0 < n <= limit for n, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=True))
        self._run((ctypes.c_uint * 3)(*grid), block, arguments)


@cache
def cpu_kernel(source, kernel, flags=()):
    return CpuKernel(source, kernel, flags)


def submit(launch, flags=()):
    cpu_kernel(launch.source, launch.kernel, flags)(launch.grid, BLOCK, launch.arguments.tobytes())


def as_device(array):
    return DeviceArray.at(array.ctypes.data, array.shape, array.dtype, array.strides, array)
