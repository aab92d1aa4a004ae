"""An engine on exactly the back ends, device and precision that are named."""

import functools
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import metadata
from typing import Any

import numpy as np

from lfrt.core import cache
from lfrt.core.errors import Error
from lfrt.core.precisions import PRECISIONS
from lfrt.core.version import VERSION
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.backends.table import BACKENDS
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.bundle.gates import Check, judge
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.devices.host import Host
from lfrt.runtime.engine import Engine
from lfrt.runtime.executor import KERNEL
from lfrt.runtime.fallbacks import Fallbacks

VERDICT = ".verdict"
CPU_LIBRARIES = ("numba", "onnxruntime", "onnxruntime-gpu", "openvino", "torch")


def start(
    bundle: Bundle,
    backends: str | Sequence[str],
    gpu: int | None,
    precision: str,
    *,
    checked: bool = True,
    kernels: bool = True,
    **settings: Any,
) -> Engine:
    """`backends` is one name, or one for each stage. `settings` go to `Engine`.

    With `kernels`, a stage that has a kernel of ours runs as that.
    If `checked`, the engine must first reproduce the bundle's references.
    """
    device: Device = Host() if gpu is None else Cuda(gpu)
    with device.current(), ExitStack() as unfinished:
        unfinished.callback(device.close)
        graphs = graphs_on(bundle, backends, device, precision, kernels)
        unfinished.pop_all()
    engine = Engine(graphs, **settings)
    if checked:
        with ExitStack() as unfinished:
            unfinished.enter_context(engine)
            if gpu is None:
                _verify_once(engine, bundle, kernels)
            else:
                _verify(engine, bundle)
            unfinished.pop_all()
    return engine


def graphs_on(
    bundle: Bundle, backends: str | Sequence[str], device: Device, precision: str, kernels: bool
) -> list[StageBackends]:
    graphs = []
    with ExitStack() as unfinished:
        for graph in bundle.graphs():
            stages = graph.manifest.stages
            named = [backends] if isinstance(backends, str) else list(backends)
            names = (named + named[-1:] * len(stages))[: len(stages)]
            kinds = [BACKENDS[name].load() for name in names]
            graphs.append(StageBackends(graph, kinds, PRECISIONS[precision], device, kernels))
            unfinished.callback(graphs[-1].close)
        unfinished.pop_all()
    return graphs


def reference_checks(engine: Engine, bundle: Bundle) -> list[Check]:
    return [
        judge(
            f"stored reference {graph.manifest.prefix}{index}",
            engine.raw(case.inputs, number),
            case,
            graph.manifest.description,
            graph.manifest.floors.get(engine.precision),
        )
        for number, graph in enumerate(bundle.graphs())
        for index, case in enumerate(graph.references())
    ]


def _verify_once(engine: Engine, bundle: Bundle, kernels: bool) -> None:
    """A CPU's verdict is remembered, since the check would take longer than a small frame."""
    key = {
        "files": bundle.manifest.files,
        "engine": str(engine),
        "kernels": kernels,
        "machine": cpu_identity(),
    }
    if cache.lookup(cache.cache_folder(), key, VERDICT) is None and _verify(engine, bundle):
        cache.replace(key, VERDICT, b"passed")


@functools.cache
def cpu_identity() -> list[str]:
    """What decides a CPU's arithmetic and speed. NumPy has already asked for its instructions."""
    installed = (found for name in CPU_LIBRARIES for found in metadata.distributions(name=name))
    versions = [f"{found.name} {found.version}" for found in installed]
    features = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return [platform.node(), platform.machine(), *features, *versions, VERSION]


def _verify(engine: Engine, bundle: Bundle) -> bool:
    """Returns whether it passed as it was, with any kernel."""
    miss = _first_miss(engine, bundle)
    if miss and engine.drop_kernels() and not _first_miss(engine, bundle):
        Fallbacks().warn(KERNEL, f"it does not reproduce PyTorch ({miss})")
    elif miss:
        raise Error(
            f"{engine} does not reproduce PyTorch: {miss}. Choose another precision or back end."
        )
    engine.reset_stats()
    return not miss


def _first_miss(engine: Engine, bundle: Bundle) -> str | None:
    for check in reference_checks(engine, bundle):
        if not check.passed:
            measured = f"error {check.error:.1e} and {check.fidelity_db:.1f} dB"
            return f"{measured}, for a gate of {check.gate}"
    return None
