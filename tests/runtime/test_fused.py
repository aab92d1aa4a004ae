import json
import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

import lfrt
from lfrt.runtime.backends.pytorch import fused, tuning
from lfrt.runtime.bundle.folder import open_bundle
from tests.runtime import fused_cases
from tests.support import networks
from tests.support.commands import run_lfrt

triton = pytest.importorskip("triton")


def fused_operators(path, precision="fp16"):
    graph = tuning.with_kernels(open_bundle(path).stages(precision)[0], fused.TUNINGS[0])
    return Counter(node.op_type for node in graph or ())


def test_both_patterns_are_found(tiny):
    operators = fused_operators(tiny.path)
    assert (operators["ViewChain"], operators["ConvPair"]) == (1, 3)
    assert not operators.keys() & {"LeakyRelu", "ReduceSum"}


def test_fp32_is_left_alone(tiny):
    assert not fused_operators(tiny.path, "fp32")


def test_a_users_pairs_are_fused_and_near_misses_are_not(tmp_path):
    def forward(x, first, a, b, c, d, e, wide, last):
        x = b(a(first(x).tanh()).relu()).tanh()  # fused
        middle = c(x).relu()
        x = (d(middle) * middle).tanh()  # the middle is read elsewhere
        return last(wide(e(x).relu()).tanh())  # dilated

    inner = [nn.Conv2d(6, 6, 3, padding=1) for _ in range(5)]
    layers = nn.Conv2d(4, 6, 1), *inner, nn.Conv2d(6, 6, 3, 1, 2, 2), nn.Conv2d(6, 49, 1)
    made = networks.built(networks.Lambda(forward, *layers), tmp_path / "b", layout="stack")
    assert fused_operators(made.path)["ConvPair"] == 1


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


@pytest.mark.gpu(real=True)
def test_the_kernels_on_a_gpu(tiny):
    for model in (tiny.path, "vslfafe-small"):
        for each in fused.TUNINGS:
            fused_cases.check(model, "cuda", each)


HALF, FLOAT = "*fp16", "*fp32"
SIGNATURES = {
    "view_chain": ([HALF, HALF, FLOAT, FLOAT, HALF, FLOAT, HALF, "i32"], {"LAYERS": 8}, 2),
    "conv_pair": (
        [HALF, HALF, FLOAT, "fp32", (HALF,) * 6, FLOAT, HALF, HALF, FLOAT, *["i32"] * 5],
        {"ROWS": 32, "COLUMNS": fused.TILE_COLUMNS, "PROJECTED": 4, "ADDED": 1, "POOL": True},
        3,
    ),
}


@pytest.mark.parametrize("name", SIGNATURES)
@pytest.mark.parametrize(
    "each", [fused.TUNINGS[0], pytest.param(fused.TUNINGS[1], marks=pytest.mark.slow)]
)
def test_the_kernels_compile_to_tensor_core_code_that_does_not_spill(name, each, tmp_path):
    from triton.backends.compiler import GPUTarget

    from lfrt.kernels import triton_kernels

    kernel, (types, constants, stages) = getattr(triton_kernels, name), SIGNATURES[name]
    constants = {**constants, "C": 64, "WIDTH": 64, "BLOCK": each.pixels}
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    pointers = [(i,) for i, kind in enumerate(types) if "*" in kind]
    pointers += [
        (i, j) for i, kind in enumerate(types) if isinstance(kind, tuple) for j in range(len(kind))
    ]
    source = triton.compiler.ASTSource(
        kernel, signature, constants, {p: [["tt.divisibility", 16]] for p in pointers}
    )
    compiled = triton.compile(
        source, GPUTarget("cuda", 90, 32), {"num_warps": each.warps, "num_stages": stages}
    )
    assert "wgmma" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 227 * 1024
    (tmp_path / "kernel").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel"], text=True
    )
    assert re.findall(r"STACK:(\d+)", usage) == ["0"]


def test_a_wrong_or_failing_kernel_is_never_chosen_and_the_choice_is_cached(
    tiny, monkeypatch, caplog
):
    bundle, timed = open_bundle(tiny.path), []
    model = bundle.stages("fp16")[0]
    tensors = fused_cases.stage_tensors(bundle.manifest, 0, (200, 200))

    def candidate(trial, choice):
        def run():
            trial._plain()
            if choice == "0":
                raise RuntimeError("too many registers")
            for name in trial._plain.outputs:
                tensors[name] *= 2 if choice == "1" else 1

        run.choice = choice
        return run

    monkeypatch.setattr(tuning._Trial, "_specialised", candidate)
    monkeypatch.setattr(tuning, "compiled", lambda program: program)
    for _ in range(2):
        with torch.no_grad():
            best = tuning.fastest_program(
                model,
                tensors,
                "GPU",
                lambda run: timed.append(run) or {"plain": 3, "2": 2}.get(run.choice, 1),
            )
        assert (best.choice, len(timed)) == ("2", 3)
    assert "too many registers" in caplog.text
    assert "another result" in caplog.text


def test_a_compiled_stage_gives_the_same_picture(tmp_path, caplog):
    network = networks.Lambda(
        lambda x, a, b: b(torch.cat([a(x).relu(), x], 1)),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Conv2d(8, 4, 1),
    )
    made, views = (
        networks.built(network, tmp_path / "b", layout="stack", views_out=2),
        networks.luma(200, 208),
    )
    with lfrt.load(made.path, backend="torch", device="cpu") as engine:
        assert networks.error(engine(views), made.source(views)) < 1e-5
        assert any("Compiled" in layer.name for layer in engine.layer_times()[0][1])
    assert "does without" not in caplog.text


def test_the_papers_network_is_counted_within_its_budget(capsys):
    counts = json.loads(
        run_lfrt(capsys, "profile", "vslfafe", "--size", "512x512", "--gpu", "h100", "--json").out
    )
    assert (counts["launches"] <= 60, counts["bytes"] <= 12e9) == (True, True)
    assert counts["traffic_floor_ms"] < counts["flops"] / 989e9


def test_a_profile_on_this_machine_is_measured(capsys):
    facts = json.loads(
        run_lfrt(capsys, "profile", "vslfafe-small", "--size", "32x24", "--json").out
    )
    assert (facts["method"], len(facts["layers"]) > 20) == ("measured", True)
