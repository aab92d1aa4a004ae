"""How a stage runs: compiled, with those of our kernels that a measurement favours."""

import hashlib
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

import lfrt.kernels
from lfrt.core import cache as stored
from lfrt.core.errors import brief
from lfrt.graphs.graph import name_of
from lfrt.runtime.backends.pytorch import fused, fusion, gpu_forms
from lfrt.runtime.backends.pytorch.compiling import compiled
from lfrt.runtime.backends.pytorch.interpreter import Specialised, parse
from lfrt.runtime.fallbacks import Fallbacks, Runner, is_out_of_memory

TOLERANCE = 2e-2  # of the values' RMS: a few 16-bit roundings, taken in another order
STRAY_SHARE = 0.002
STRAY_SHARE_OF_A_MAP = 0.05  # a disparity is ill-defined wherever the picture is flat
BF16_COARSENESS = 8  # its roundings over those of FP16
COMPILER = "torch.compile"
TRITON_KERNELS = "its Triton kernels"
LIBRARY = -1  # in place of a tuning's index

Timer = Callable[[Runner], float]


def prepared_for_gpu(graph: ir.Graph, choose: fusion.Chooser | None) -> ir.Graph:
    """The graph as a GPU compiles it. With no `choose`, it gets none of our kernels."""
    if choose:
        fusion.fuse(graph, choose)
    gpu_forms.restate(graph)
    return graph


def fastest_runner(
    model: bytes,
    plain: Specialised,
    gpu: str | None,
    timer: Timer,
    fallbacks: Fallbacks,
    maps: Collection[str] = (),
) -> tuple[Runner, str]:
    """The runner, and its form in words. `gpu` is the card's name, and `maps` are outputs.

    The stage's inputs must hold those of a real frame.
    """
    trial = _Trial(plain, maps)

    def compiled_graph(graph: ir.Graph) -> Runner:
        return trial.checked(compiled(Specialised(graph, plain.tensors)))

    kernel_failure = None
    if gpu and find_spec("triton"):
        tuner = _KernelTuner(plain, gpu, timer)
        try:
            graph = prepared_for_gpu(parse(model), tuner.choose)
            if tuner.placed:
                return compiled_graph(graph), f"compiled, with {', '.join(tuner.placed)}"
        except Exception as error:  # compilers raise many kinds when a machine does not suit them
            if is_out_of_memory(error):
                raise
            kernel_failure = brief(error)
    with fallbacks.attempt(COMPILER):
        runner = compiled_graph(prepared_for_gpu(parse(model), None) if gpu else parse(model))
        if kernel_failure:  # only now is it known that the compiler was not to blame
            fallbacks.warn(TRITON_KERNELS, kernel_failure)
        return runner, "compiled"
    plain()  # its outputs are the next stage's inputs
    return plain, "interpreted"


class _Trial:
    """Every candidate must agree with the interpreter."""

    def __init__(self, plain: Specialised, maps: Collection[str] = ()) -> None:
        self._maps = maps
        is_bf16 = any(tensor.dtype == torch.bfloat16 for tensor in plain.constants.values())
        self._tolerance = TOLERANCE * (BF16_COARSENESS if is_bf16 else 1)
        self._outputs = {name: plain.tensors[name] for name in plain.outputs}
        plain()
        self._expected = {name: tensor.clone() for name, tensor in self._outputs.items()}

    def checked(self, runner: Runner) -> Runner:
        for tensor in self._outputs.values():
            tensor.fill_(torch.nan)
        runner()
        for name, expected in self._expected.items():
            strays = STRAY_SHARE_OF_A_MAP if name in self._maps else STRAY_SHARE
            if not _close(self._outputs[name], expected, self._tolerance, strays):
                raise ValueError(f"it gave another result for {name}")
        return runner


class _KernelTuner:
    """Times each kind of site on its own: our kernel in each tuning, and cuDNN compiled."""

    def __init__(self, stage: Specialised, gpu: str, timer: Timer) -> None:
        self._stage = stage
        self._gpu = gpu
        self._timer = timer
        self._choices: dict[str, int] = {}

    @property
    def placed(self) -> list[str]:
        return [kind for kind, choice in self._choices.items() if choice != LIBRARY]

    def choose(self, site: fusion.Site) -> fused.Tuning | None:
        if site.kind not in self._choices:
            key = {
                "site": site.kind,
                "shape": list(self._stage.shapes[name_of(site.inputs[0])].shape),
                "gpu": self._gpu,
                "code": _code_digest(),
            }
            known = stored.cached(key, ".choice", lambda: json.dumps(self._fastest(site)).encode())
            self._choices[site.kind] = json.loads(known)
        choice = self._choices[site.kind]
        return None if choice == LIBRARY else fused.TUNINGS[choice]

    def _fastest(self, site: fusion.Site) -> int:
        from triton.runtime.errors import OutOfResources

        tensors = {name_of(value): self._noise(value) for value in (*site.inputs, *site.outputs)}
        trial = _Trial(Specialised(site.extracted(), tensors))
        seconds: dict[int, float] = {}
        for index, tuning in enumerate(fused.TUNINGS):
            graph = prepared_for_gpu(site.extracted(), partial(fusion.always, tuning))
            with suppress(OutOfResources):  # a tuning may well be too large for this card
                seconds[index] = self._timer(trial.checked(Specialised(graph, tensors)))
        library = Specialised(prepared_for_gpu(site.extracted(), None), tensors)
        seconds[LIBRARY] = self._timer(compiled(library))
        return min(seconds, key=seconds.__getitem__)

    def _noise(self, value: ir.Value) -> Tensor:
        """Convolutions are smooth, so noise tests them well."""
        like = self._stage.shapes[name_of(value)]
        device = self._stage.device
        generator = torch.Generator(device).manual_seed(0)
        noise = torch.rand(like.shape, dtype=like.dtype, device=device, generator=generator)
        return noise.contiguous(memory_format=torch.channels_last) if noise.ndim == 4 else noise


@cache
def _code_digest() -> str:
    import triton

    kernels = Path(lfrt.kernels.__path__[0], "triton_kernels.py")
    sources = [path.read_bytes() for path in (*sorted(Path(__file__).parent.glob("*.py")), kernels)]
    versions = f"{torch.__version__} {triton.__version__}".encode()
    return hashlib.sha256(b"".join([*sources, versions])).hexdigest()


def _close(result: Tensor, expected: Tensor, tolerance: float, strays: float) -> bool:
    """A few pixels may differ by much, where an arg-max or a nearest pixel met a near-tie."""
    difference = (result.float() - expected).abs()
    bound = tolerance * expected.float().square().mean().sqrt()
    return bool(difference.isfinite().all() and (difference > bound).float().mean() <= strays)
