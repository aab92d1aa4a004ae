"""Whether a stage uses the fused kernels. Only a measurement on this very GPU says yes."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from lfrt.core.errors import brief
from lfrt.runtime import cache
from lfrt.runtime.backends.base import Program
from lfrt.runtime.backends.pytorch.interpreter import Graph, Specialised
from lfrt.runtime.bundle.manifest import POSITIONS, SHARE

log = logging.getLogger("lfrt")

TOLERANCE = 3e-3  # relative RMS: a few FP16 roundings, taken in another order
REQUIRED_GAIN = 1.03
LEAST_PIXELS = 64 * 64  # below this, launches cost more than memory traffic

Timer = Callable[[Program], float]


def fastest_graph(
    graph: Graph, model: bytes, tensors: Mapping[str, Tensor], gpu: str, timer: Timer
) -> Graph:
    if not find_spec("triton") or max(t.shape[2:].numel() for t in tensors.values()) < LEAST_PIXELS:
        return graph
    import triton

    from lfrt.kernels import triton_kernels
    from lfrt.runtime.backends.pytorch import fused, fusion

    graphs = [graph, *(fusion.fuse(graph, tuning) for tuning in fused.TUNINGS)]
    if len(graphs[1].steps) == len(graph.steps):
        return graph
    code = b"".join(
        Path(str(module.__file__)).read_bytes() for module in (fused, fusion, triton_kernels)
    )
    key = {
        "graph and kernels": hashlib.sha256(model + code).hexdigest(),
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        "gpu": gpu,
        "versions": [torch.__version__, triton.__version__],
    }
    times = json.loads(
        cache.cached(key, ".choice", lambda: json.dumps(measure(graphs, tensors, timer)).encode())
    )
    return graphs[choose(times)]


def choose(times: Sequence[float | None]) -> int:
    """The first time is the plain graph's, and a tie goes to it."""
    handicapped = {i: time * (REQUIRED_GAIN if i else 1) for i, time in enumerate(times) if time}
    return min(handicapped, key=handicapped.__getitem__)


def measure(
    graphs: Sequence[Graph], tensors: Mapping[str, Tensor], timer: Timer
) -> list[float | None]:
    """Each graph's time, or None if it fails or strays from the first. Overwrites the buffers."""
    plain, *candidates = graphs
    for name, tensor in tensors.items():
        if name not in (SHARE, POSITIONS):
            tensor.uniform_(generator=torch.Generator(tensor.device).manual_seed(0))
    times: list[float | None] = [timer(Specialised(plain, tensors))]
    expected = {name: tensors[name].clone() for name in plain.outputs}
    for graph in candidates:
        for name in expected:
            tensors[name].fill_(torch.nan)
        try:
            time = timer(Specialised(graph, tensors))
        except Exception as error:  # Triton raises many kinds when a kernel does not suit a GPU
            log.debug("A fused kernel does not run here: %s", brief(error))
            time = None
        right = all(_close(tensors[name], value) for name, value in expected.items())
        times.append(time if right else None)
    return times


def _close(result: Tensor, expected: Tensor) -> bool:
    error, size = (
        torch.linalg.vector_norm(x, dtype=torch.float32) for x in (result - expected, expected)
    )
    return bool(error <= TOLERANCE * size)
