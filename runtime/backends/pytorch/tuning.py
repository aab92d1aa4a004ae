"""Which program runs a stage: compiled, with or without our kernels. A measurement decides."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

import lfrt.kernels
from lfrt.core.errors import brief
from lfrt.model import POSITIONS
from lfrt.runtime import cache
from lfrt.runtime.backends.base import ALLOCATION_FAILURES, Program
from lfrt.runtime.backends.pytorch import fused, fusion
from lfrt.runtime.backends.pytorch.compiling import compiled
from lfrt.runtime.backends.pytorch.interpreter import Specialised, parse
from lfrt.runtime.bundle.manifest import SHARE

log = logging.getLogger("lfrt")

TOLERANCE = 2e-2  # of the values' RMS: a few 16-bit roundings, taken in another order
LEAST_PIXELS = {"cuda": 64 * 64, "cpu": 200 * 200}  # below this, compiling never repays its time
STRAY_SHARE = 0.002
PLAIN = "plain"

Timer = Callable[[Program], float]


def with_kernels(model: bytes, tuning: fused.Tuning) -> ir.Graph | None:
    graph = parse(model)
    return graph if fusion.fuse(graph, tuning) else None


def fastest_program(
    model: bytes, tensors: Mapping[str, Tensor], gpu: str | None, timer: Timer
) -> Program:
    """`gpu` is the card's name. This overwrites the buffers."""
    plain, first = Specialised(parse(model), tensors), next(iter(tensors.values()))
    if max(t.shape[2:].numel() for t in tensors.values()) < LEAST_PIXELS[first.device.type]:
        return plain
    trial = _Trial(model, plain, timer)
    if not (gpu and find_spec("triton") and with_kernels(model, fused.TUNINGS[0])):
        return trial.compiled(PLAIN) or plain
    import triton

    sources = [
        *Path(__file__).parent.glob("*.py"),
        Path(lfrt.kernels.__path__[0], "triton_kernels.py"),
    ]
    key = {
        "graph and code": hashlib.sha256(
            b"".join([model, *map(Path.read_bytes, sorted(sources))])
        ).hexdigest(),
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        "gpu": gpu,
        "versions": [torch.__version__, triton.__version__],
    }
    times = json.loads(cache.cached(key, ".choice", lambda: json.dumps(trial.times()).encode()))
    return next(filter(None, map(trial.compiled, sorted(times, key=times.get))), plain)


class _Trial:
    """Every candidate must agree with the interpreter on random inputs."""

    def __init__(self, model: bytes, plain: Specialised, timer: Timer) -> None:
        self._model, self._plain, self._timer = model, plain, timer
        self._compiled: dict[str, Program | None] = {}
        for name, tensor in plain.tensors.items():
            if name not in (SHARE, POSITIONS):
                tensor.uniform_(generator=torch.Generator(tensor.device).manual_seed(0))
        plain()
        self._expected = {name: plain.tensors[name].clone() for name in plain.outputs}

    def _specialised(self, choice: str) -> Specialised:
        graph = None if choice == PLAIN else with_kernels(self._model, fused.TUNINGS[int(choice)])
        return self._plain if graph is None else Specialised(graph, self._plain.tensors)

    def _checked(self, make: Callable[[], Program], what: str) -> Program | None:
        tensors = self._plain.tensors
        for name in self._expected:
            tensors[name].fill_(torch.nan)
        try:
            program = make()
            program()
        except Exception as error:  # compilers raise many kinds when a machine does not suit them
            if any(words in str(error).lower() for words in ALLOCATION_FAILURES):
                raise
            log.warning("The torch back end does without %s, which failed: %s.", what, brief(error))
            return None
        if all(_close(tensors[name], value) for name, value in self._expected.items()):
            return program
        log.warning("The torch back end does without %s, which gave another result.", what)
        return None

    def compiled(self, choice: str) -> Program | None:
        if choice not in self._compiled:
            what = "torch.compile" if choice == PLAIN else "its fused kernels"
            self._compiled[choice] = self._checked(
                lambda: compiled(self._specialised(choice)), what
            )
        return self._compiled[choice]

    def times(self) -> dict[str, float]:
        """Seconds for the plain graph and for the best tuning. Tunings are compared uncompiled."""
        tunings = {
            choice: self._timer(program)
            for choice in map(str, range(len(fused.TUNINGS)))
            if (program := self._checked(partial(self._specialised, choice), f"tuning {choice}"))
        }
        choices = [PLAIN, *sorted(tunings, key=tunings.__getitem__)[:1]]
        return {c: self._timer(program) for c in choices if (program := self.compiled(c))}


def _close(result: Tensor, expected: Tensor) -> bool:
    """A few pixels may differ by much, where an arg-max or a nearest pixel met a near-tie."""
    difference, size = (result.float() - expected).abs(), expected.float().square().mean().sqrt()
    bound = TOLERANCE * size
    return bool(difference.isfinite().all() and (difference > bound).float().mean() <= STRAY_SHARE)
