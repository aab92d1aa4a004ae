import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import pytest
import torch
from torch import nn

import lfrt
from lfrt.runtime.backends.pytorch import counting, fused, triton_code, tuning
from lfrt.runtime.backends.pytorch.backend import library_switches
from lfrt.runtime.backends.pytorch.interpreter import Specialised, parse
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.fallbacks import Fallbacks
from tests.runtime import fused_cases
from tests.support import networks, simulated_libraries
from tests.support.commands import run_lfrt

triton = pytest.importorskip("triton")


def fused_operators(path, precision="fp16", stage=0):
    graph = fused_cases.with_kernels(open_bundle(path).stages(precision)[stage])
    return Counter(node.op_type for node in graph)


def test_both_patterns_are_found(tiny):
    operators = fused_operators(tiny.path)
    assert (operators["ViewChain"], operators["Conv3x3"]) == (1, 7)
    assert not operators.keys() & {"LeakyRelu", "ReduceSum"}


def test_lives_dilated_residual_layers_are_found():
    assert fused_operators("live", stage=2)["Conv3x3"] == 6


def test_fp32_is_left_alone(tiny):
    assert not fused_operators(tiny.path, "fp32").keys() & {"ViewChain", "Conv3x3"}


def test_a_users_convolutions_are_fused_and_near_misses_are_not(tmp_path):
    def forward(x, first, plain, dilated, grouped, tall, last):
        x = dilated(plain(first(x).tanh()).relu()).tanh()
        return last(tall(grouped(x).tanh()).tanh())

    layers = [
        nn.Conv2d(4, 6, 1),
        nn.Conv2d(6, 6, 3, padding=1),
        nn.Conv2d(6, 6, 3, padding=2, dilation=2),
        nn.Conv2d(6, 6, 3, padding=1, groups=2),
        nn.Conv2d(6, 6, 3, padding=(2, 1), dilation=(2, 1)),
        nn.Conv2d(6, 49, 1),
    ]
    made = networks.built(networks.Lambda(forward, *layers), tmp_path / "b", layout="stack")
    assert fused_operators(made.path)["Conv3x3"] == 2


@pytest.mark.parametrize(
    ("model", "each"),
    [
        ("tiny", fused.TUNINGS[-1]),
        *(pytest.param("vslfafe-small", each, marks=pytest.mark.slow) for each in fused.TUNINGS),
    ],
)
def test_the_kernels_in_tritons_interpreter(tiny, model, each):
    bundle = tiny.path if model == "tiny" else model
    command = [sys.executable, "-m", "tests.runtime.fused_cases", bundle, *map(str, each)]
    subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("each", fused.TUNINGS)
def test_the_kernels_on_a_gpu(tiny, each):
    with library_switches(benchmark=False), suppress(triton.runtime.errors.OutOfResources):
        fused_cases.check_convolutions("cuda", each)
        for model in (tiny.path, "vslfafe-small"):
            fused_cases.check_stages(model, "cuda", each)


def wide_launch(kernel, each):
    x = torch.empty(4, 64, 512, 512, dtype=torch.half).to(memory_format=torch.channels_last)
    blocks, rows = torch.empty(128, 64, 64, dtype=torch.half), torch.empty(32, 64)
    if kernel == "view_chain":
        return fused.LAUNCHES[kernel](x, [blocks, rows, rows[0, :8], blocks[:32], rows], x, each)
    packed = [blocks[:9], blocks[:0], rows]
    return fused.LAUNCHES[kernel](x, packed, 0.1, 1, [], [x], None, x, rows, each)


@pytest.mark.parametrize("kernel", fused.LAUNCHES)
def test_the_kernels_compile_to_tensor_core_code_that_does_not_spill(kernel):
    code, shared_bytes = triton_code.machine_code(wide_launch(kernel, fused.TUNINGS[0]), 90)
    names = Counter(instruction.name.split(".")[0] for instruction in code.instructions)
    assert 0 < names["WARPGROUP"] < names["HGMMA"]  # or it waits after each product
    assert shared_bytes <= 227 * 1024
    assert code.stack_bytes == 0


@pytest.mark.parametrize("kernel", fused.LAUNCHES)
def test_one_tuning_fits_an_rtx_card(kernel):
    assert triton_code.machine_code(wide_launch(kernel, fused.TUNINGS[-1]), 89)[1] <= 99 * 1024


def test_each_kernel_is_chosen_on_its_own_and_the_choice_is_cached(tiny, monkeypatch):
    bundle, timed = open_bundle(tiny.path), []
    model = bundle.stages("fp16")[0]
    plain = Specialised(parse(model), fused_cases.stage_tensors(bundle.manifest, 0, (8, 8)))

    def seconds(program):
        timed.append(program)
        return 1 if "ViewChain" in program.operators else 3 if "Conv3x3" in program.operators else 2

    monkeypatch.setattr(fused, "run", simulated_libraries.compute_triton)
    monkeypatch.setattr(tuning, "compiled", lambda program: program)
    counts = []
    for _ in range(2):
        with torch.no_grad():
            best, _ = tuning.fastest_runner(model, plain, "GPU", seconds, Fallbacks())
        assert best.operators & {"ViewChain", "Conv3x3"} == {"ViewChain"}
        counts.append(len(timed))
    assert counts[0] == counts[1] > 0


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
    assert "runs without" not in caplog.text


@pytest.mark.slow
def test_the_papers_network_is_estimated_within_its_budget(capsys):
    counts = json.loads(
        run_lfrt(capsys, "profile", "vslfafe", "--size", "512x512", "--gpu", "h100", "--json").out
    )
    assert counts["floor_ms"] < counts["estimate_ms"] <= 12
    assert counts["launches"] <= 70
    assert counts["bytes"] < counts["l2_bytes"] <= 40e9


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 4, 5])
def test_the_estimate_of_inductors_kernels_follows_their_machine_code(stage):
    from tests.support.inductor_code import executed_instructions

    bundle, estimated, compiled = open_bundle("live"), [], []

    def visit(node):
        if not node.is_extern():
            estimated.append(counting.fused_work(node).instructions)
            compiled.append(executed_instructions(node))

    tensors = fused_cases.stage_tensors(bundle.manifest, stage, (1080, 1920), fill=False)
    counting.schedule(bundle.stages("fp16")[stage], tensors, visit)
    assert 0.85 < sum(estimated) / sum(compiled) < 2


def test_a_profile_on_this_machine_is_measured(capsys):
    facts = json.loads(
        run_lfrt(capsys, "profile", "vslfafe-small", "--size", "32x24", "--json").out
    )
    assert (facts["method"], len(facts["layers"]) > 20) == ("measured", True)
