import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

from lfrt.runtime.backends.pytorch import interpreter, tuning
from lfrt.runtime.bundle.folder import open_bundle
from tests.support import networks

triton = pytest.importorskip("triton")

from lfrt.kernels import triton_kernels  # noqa: E402
from lfrt.runtime.backends.pytorch import fused, fusion
from tests.runtime import fused_cases  # noqa: E402


def fused_steps(path, precision="fp16"):
    graph = interpreter.parse(open_bundle(path).stages(precision)[0])
    return fusion.fuse(graph, fused.TUNINGS[0]).steps


def test_both_patterns_are_found(tiny):
    steps = fused_steps(tiny.path)
    operators = Counter(step.operator for step in steps)
    assert (operators["ViewChain"], operators["ConvPair"]) == (1, 3)
    assert not operators.keys() & {"LeakyRelu", "ReduceSum", "Reshape"}
    assert max(len(step.outputs) for step in steps) == 2


def test_fp32_is_left_alone(tiny):
    assert not {"ViewChain", "ConvPair"} & {s.operator for s in fused_steps(tiny.path, "fp32")}


def test_a_users_pairs_are_fused_and_near_misses_are_not(tmp_path):
    def forward(x, first, a, b, c, d, e, wide, last):
        x = b(a(first(x).tanh()).relu()).tanh()  # fused
        middle = c(x).relu()
        x = (d(middle) * middle).tanh()  # the middle is read elsewhere
        return last(wide(e(x).relu()).tanh())  # dilated

    inner = [nn.Conv2d(6, 6, 3, padding=1) for _ in range(5)]
    layers = nn.Conv2d(4, 6, 1), *inner, nn.Conv2d(6, 6, 3, 1, 2, 2), nn.Conv2d(6, 49, 1)
    made = networks.built(networks.Lambda(forward, *layers), tmp_path / "b", layout="stack")
    assert [step.operator for step in fused_steps(made.path)].count("ConvPair") == 1


@pytest.mark.parametrize(
    ("model", "each"),
    [
        ("tiny", fused.Tuning(128, 4, 4)),  # the interpreter is slow, so CI takes small tiles
        *(pytest.param("vslfafe-small", each, marks=pytest.mark.slow) for each in fused.TUNINGS),
    ],
)
def test_the_kernels_in_tritons_interpreter(tiny, model, each):
    bundle = tiny.path if model == "tiny" else model
    command = [sys.executable, "-m", "tests.runtime.fused_cases", bundle, *map(str, each)]
    subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
def test_the_kernels_on_a_gpu(tiny):
    for model in (tiny.path, "vslfafe-small"):
        for each in fused.TUNINGS:
            fused_cases.check(model, "cuda", each)


HALF, FLOAT = "*fp16", "*fp32"
SIGNATURES = {
    "view_chain": (
        [HALF, HALF, FLOAT, FLOAT, HALF, FLOAT, HALF, "i32"],
        {"LAYERS": 8},
    ),
    "conv_pair": (
        [HALF, HALF, FLOAT, "fp32", HALF, FLOAT, HALF, HALF, FLOAT, *["i32"] * 5],
        {"ROWS": 16, "COLUMNS": fused.TILE_COLUMNS, "RESIDUAL": True, "POOL": True},
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_kernels_compile_to_tensor_core_code_for_sm_90(name, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, (types, constants) = getattr(triton_kernels, name), SIGNATURES[name]
    constants = {**constants, "C": 64, "WIDTH": 64, "BLOCK": 64}
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if "*" in kind}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    options = {"num_warps": 4, "num_stages": 1 if name == "view_chain" else 3}
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    assert "wgmma" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 227 * 1024


@pytest.mark.parametrize(
    ("times", "chosen"), [([1, 0.9, 0.5], 2), ([1, 0.99, 2], 0), ([1, None, None], 0)]
)
def test_only_a_clear_gain_wins(times, chosen):
    assert tuning.choose(times) == chosen


def test_a_wrong_or_failing_kernel_is_never_chosen_and_the_choice_is_cached(tiny, monkeypatch):
    bundle = open_bundle(tiny.path)
    model = bundle.stages("fp16")[0]
    graph = interpreter.parse(model)

    def candidate(graph, each):
        last = graph.steps[-1]
        function = [lambda *a: 1 / 0, lambda *a: 2 * last.function(*a), last.function]
        changed = replace(last, function=function[fused.TUNINGS.index(each)], operator=str(each))
        return replace(graph, steps=[*graph.steps, changed])

    times = [3.0, 1.0, 2.0]
    monkeypatch.setattr(fusion, "fuse", candidate)
    tensors = fused_cases.stage_tensors(bundle.manifest, 0, (64, 64))
    for _ in range(2):
        with torch.no_grad():
            best = tuning.fastest_graph(
                graph, model, tensors, "GPU", lambda run: run() or times.pop(0)
            )
        assert best.steps[-1].operator == str(fused.TUNINGS[2])
