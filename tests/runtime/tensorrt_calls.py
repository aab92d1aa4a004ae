"""Our builder and back end, run against objects that only check each call's name and arguments.

The signatures are read from the real bindings, whose module is this program's argument.
"""

import importlib
import re
import sys
import tempfile

import pytest

from lfrt.core.precisions import FP16
from lfrt.runtime.backends import tensorrt_builder
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.backends.tensorrt import TensorRT
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.tiling.planner import Workload, plan_tiles
from lfrt.runtime.tiling.workspace import Workspace
from tests.support.rig import simulate

real = importlib.import_module(sys.argv[1])
checked = set()
ACCEPTS = {int: "int|Int", str: "str", bytes: "uffer", tuple: "tuple|Dims", list: "list|Dims"}


def accepts(annotation, value):
    kinds = (value.kind if isinstance(value, Echo) else type(value)).__mro__
    return any(
        re.search(ACCEPTS.get(kind, rf"\b{kind.__name__}\b"), annotation) for kind in kinds[:-1]
    )


def call(kind, name, arguments):
    for parameters, returned in re.findall(
        rf"{name}\(self: (.*)\) -> (.*)", getattr(kind, name).__doc__
    ):
        annotations = re.split(r", \w+: ", parameters)[1:]
        required = sum(" = " not in annotation for annotation in annotations)
        if required <= len(arguments) <= len(annotations) and all(
            map(accepts, annotations, arguments)
        ):
            checked.add(name)
            result = re.split("[.:]", returned)[-1]
            plain = {"bool": True, "int": 256, "None": None, "IHostMemory": b"engine"}
            if result == "TensorIOMode":
                return real.TensorIOMode.INPUT
            return plain[result] if result in plain else Echo(getattr(real, result))
    raise TypeError(f"{kind.__name__}.{name} does not take {arguments}")


class Echo:
    def __init__(self, kind):
        vars(self)["kind"] = kind

    def __getattr__(self, name):
        if isinstance(getattr(self.kind, name), property):
            return 256
        return lambda *arguments: call(self.kind, name, arguments)

    def __setattr__(self, name, value):
        assert getattr(self.kind, name).fset, name


class Module:
    def __init__(self):
        self.__name__ = "tensorrt_rtx" if "rtx" in real.__name__ else "tensorrt"

    def __getattr__(self, name):
        kind = getattr(real, name)
        if name not in ("Builder", "OnnxParser", "Runtime"):
            return kind
        return lambda *arguments: call(kind, "__init__", arguments) or Echo(kind)


with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
    patch.setenv("LFRT_CACHE", folder)
    simulate(patch, real)
    library = tensorrt_builder.Library(Module())
    patch.setattr(tensorrt_builder, "library", lambda: library)
    bundle, device = open_bundle("vslfafe-small"), Cuda(0)
    with device.current():
        plan = plan_tiles(bundle.manifest, Workload(8, 8, 49), 10**9)
        Workspace(StageBackends(bundle, [TensorRT] * 5, FP16, device, False), plan).close()
assert checked > {"build_serialized_network", "set_device_memory", "execute_async_v3"}
assert all(hasattr(real.ParserError, name) for name in ("node_operator", "node_name", "desc"))
