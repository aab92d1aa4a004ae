"""The CUDA sources, compiled by NVRTC. It needs no GPU."""

import importlib
import re
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from lfrt.core.errors import Error, brief, require
from lfrt.kernels.translation import translated


class Compiled(NamedTuple):
    cubin: bytes
    symbol: bytes


@cache
def source_text(source: str) -> str:
    """A file of `cuda/` with its includes in place. An included Python module is translated."""
    if source.endswith(".py"):
        return translated(importlib.import_module(source.removesuffix(".py").replace("/", ".")))
    text = resources.files("lfrt.kernels").joinpath("cuda", source).read_text("utf-8")
    return re.sub(r'(?m)^#include "(.+)"$', lambda include: source_text(include[1]), text)


@cache
def compile_kernel(source: str, kernel: str, architecture: int) -> Compiled:
    """One instance of a kernel template, for a compute capability such as 89."""
    nvrtc = require("cuda.bindings.nvrtc", "cuda", "A GPU back end")

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(result[0].name)
        return result[-1]

    try:
        text = source_text(source).encode()
        program = checked(nvrtc.nvrtcCreateProgram(text, source.encode(), 0, [], []))
    except RuntimeError as error:
        raise Error(f"NVRTC does not load ({brief(error)}). Run `lfrt doctor`.") from error
    try:
        checked(nvrtc.nvrtcAddNameExpression(program, kernel.encode()))
        options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
        checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
        cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Compiled(cubin, bytes(checked(nvrtc.nvrtcGetLoweredName(program, kernel.encode()))))
    except RuntimeError as error:
        log = b" " * checked(nvrtc.nvrtcGetProgramLogSize(program))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise Error(
            f"NVRTC cannot compile {kernel} for sm_{architecture} ({error}: {log[:-1].decode()}). "
            "Install an NVRTC that supports this GPU."
        ) from error
    finally:
        nvrtc.nvrtcDestroyProgram(program)
