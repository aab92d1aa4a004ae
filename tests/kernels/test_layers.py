"""The CPU's layer kernels against PyTorch, at odd sizes and channel counts."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F  # noqa: N812

from lfrt.calibration.layers import Quantised
from lfrt.calibration.qdq import with_qdq
from lfrt.kernels.layers.jobs import Word
from lfrt.kernels.layers.sharing import COUNTERS
from lfrt.kernels.layers.winograd import NUMBERED
from lfrt.kernels.layers.words import WORDS
from lfrt.runtime.backends.numba.narrow import narrow_layers
from tests.support.commands import WITH_CHECKOUT
from tests.support.drawing import drawn
from tests.support.layer_graphs import compared, exported, graph_of, noise, run_on_kernels
from tests.support.networks import Lambda

CHANNELS = st.sampled_from([8, 9, 16, 23, 32, 49, 64, 80])
SIDES = st.integers(2, 27)
ENDINGS = [
    lambda y, term: y,
    lambda y, term: y.relu(),
    lambda y, term: F.leaky_relu(y + term, 0.2),
    lambda y, term: term + F.leaky_relu(0.1 * y + 1),
]


def needs(word):
    return pytest.mark.skipif(word not in WORDS, reason=f"needs a CPU that multiplies {word.name}")


@pytest.mark.parametrize("algorithm", NUMBERED, ids=lambda a: f"F({a.results}, {a.taps})")
def test_each_algorithm_is_a_correlation(algorithm):
    pixels, taps = (np.random.default_rng(0).random(n) for n in (algorithm.points, algorithm.taps))
    products = (algorithm.from_taps @ taps) * (algorithm.from_pixels @ pixels)
    assert np.allclose(algorithm.to_results @ products, np.correlate(pixels, taps), atol=1e-8)


@st.composite
def convolutions(draw):
    axes = draw(st.sampled_from([2, 2, 3]))
    is_transposed = draw(st.sampled_from([False, False, True]))

    def each_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(axes))

    groups = 1 if is_transposed else draw(st.sampled_from([1, 1, 2]))
    inputs, outputs = (groups * draw(n) for n in (CHANNELS, CHANNELS | st.integers(1, 3)))
    taps = each_axis(1, 2, 3, 3, 5, 7) if axes == 2 else each_axis(1, 3)
    strides = tuple(map(min, each_axis(1, 1, 1, 2, 3), taps))
    dilations = 1 if is_transposed else each_axis(1, 1, 2, 3)
    padding = tuple(draw(st.integers(0, n - 1)) for n in taps)
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{axes}d")
    layer = kind(inputs, outputs, taps, strides, padding, dilation=dilations, groups=groups)
    sides = [draw(SIDES) // (axes - 1) + 3 * n for n in taps]
    return layer, (draw(st.integers(1, 3)), inputs, *sides)


@drawn(60)
@given(convolutions(), st.sampled_from(ENDINGS))
def test_a_drawn_convolution_is_fused_and_matches(convolution, ending):
    layer, shape = convolution
    x = noise(*shape)
    term = noise(*layer(x).shape)
    made = compared(Lambda(lambda x, layer: ending(layer(x), term), layer), x, 5e-5)
    assert not [step for step in made.steps if step.startswith("library")]


@pytest.mark.parametrize(
    ("taps", "side", "method"),
    [(3, 32, "4x4 tiles"), (3, 5, "5x5 tiles"), (5, 32, "4x4 tiles"), (1, 32, "direct")],
)
def test_the_method_that_multiplies_least_is_taken(taps, side, method):
    module = Lambda(lambda x, layer: layer(x), nn.Conv2d(64, 64, taps, padding=taps // 2))
    assert method in " ".join(compared(module, noise(2, 64, side, side)).steps)


def test_views_slices_and_concatenations_are_read_in_place():
    def forward(x, first, across_views, last):
        features = first(x)
        joined = torch.cat([features[:, 16:], features], 1).flip(3)
        epipolar = joined.permute(2, 1, 0, 3)
        return last(F.pixel_shuffle(across_views(epipolar), 2)).sum(1)

    layers = nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(48, 64, 3, padding=1), nn.Conv2d(16, 8, 1)
    steps = compared(Lambda(forward, *layers), noise(5, 8, 11, 13)).steps
    layers = [index for index, step in enumerate(steps) if step.startswith("convolution")]
    assert np.diff(layers).tolist() == [1, 1]


def test_a_sum_of_convolutions_overwrites_its_own_term():
    def forward(x, first, second, third):
        features = first(x)
        return third(second(features) + third(features))

    module = Lambda(forward, *(nn.Conv2d(64, 64, 1) for _ in range(3)))
    assert compared(module, noise(1, 64, 31, 31)).arena < 2.1 * 4 * 64 * 31 * 31


def every_layer_may_round(model):
    return {node.outputs[0].name: None for node in graph_of(model) if node.op_type == "Conv"}


@needs(Word.SHORTS)
@drawn(12)
@given(st.sampled_from([16, 48, 64, 128]), st.sampled_from([32, 49]), SIDES)
def test_shorts_are_as_fine_as_bf16_on_noise_in_uneven_channels(inputs, outputs, side):
    module = Lambda(lambda x, layer: layer(x), nn.Conv2d(inputs, outputs, 3, padding=1))
    gains = 10 ** noise(1, inputs, 1, 1)
    weight = module.layers[0].weight
    weight.data /= gains
    x = noise(2, inputs, side + 8, 21) * gains
    made = compared(module, x, 3e-2, every_layer_may_round(exported(module, x)))
    assert "shorts" in " ".join(made.steps) or inputs > 64
    with torch.no_grad():
        expected = module(x).numpy()
        in_bf16 = module.bfloat16()(x.bfloat16()).float().numpy()
    assert np.std(made.result - expected) < 1.2 * np.std(in_bf16 - expected)


@needs(Word.SHORTS)
def test_shorts_keep_a_nan_and_a_lamp_to_their_own_tiles():
    module = Lambda(lambda x, layer: layer(x), nn.Conv2d(32, 32, 3, padding=1))
    x = noise(1, 32, 40, 40)
    model = exported(module, x)
    expected = module(x).detach().numpy()
    x[0, 3, 2, 2] = np.nan
    x[0, 5, 2, 37] = 1e6
    result = run_on_kernels(model, x, expected.shape, every_layer_may_round(model)).result
    assert np.isnan(result[0, :, 2, 2]).all()
    assert np.abs(result - expected)[:, :, 10:].max() < 0.02


@needs(Word.BF16)
@drawn(8)
@given(st.sampled_from([(10, 1), (64, 1), (128, 2)]), st.sampled_from([128, 192, 130]), SIDES)
def test_bf16_layers_round_as_pytorch_does(first, width, side):
    inputs, groups = first
    layers = nn.Conv2d(inputs, width, 1, groups=groups), nn.Conv2d(width, 131, 1)
    module = Lambda(lambda x, first, second: second(first(x).relu()), *layers).bfloat16().float()
    x = noise(2, inputs, side, 7)
    model = exported(module, x)
    narrow = graph_of(model)
    for value in narrow.initializers.values():
        value.const_value = ir.tensor(
            value.const_value.numpy().astype(ir.DataType.BFLOAT16.numpy())
        )
    with torch.no_grad():
        expected = layers[1](layers[0](x.bfloat16().float()).relu().bfloat16().float()).numpy()
    made = run_on_kernels(model, x, expected.shape, narrow_layers(narrow))
    assert sum("bf16" in step for step in made.steps) == 1 + groups
    assert np.median(np.abs(made.result - expected)) < 1e-5
    assert np.abs(made.result - expected).max() < 0.02  # a tie may round either way


def in_int8(weight, scales, bias, gains):
    return Quantised(
        weight=weight.to(torch.int8).numpy(),
        scales=scales.numpy(),
        bias=bias.detach().numpy(),
        gains=gains.numpy(),
        result_peaks=scales.numpy(),
    )


def convolution_names(model):
    return [node.outputs[0].name for node in graph_of(model) if node.op_type == "Conv"]


@needs(Word.BYTES)
@drawn(12)
@given(
    st.sampled_from([12, 64, 72, 96]), st.sampled_from([8, 20, 128]), SIDES, st.sampled_from([1, 3])
)
def test_int8_layers_round_and_clip_as_pytorch_does(inputs, width, side, taps):
    layers = nn.Conv2d(inputs, width, taps, padding=taps // 2), nn.Conv2d(width, 9, 3, 2, 2)
    module = Lambda(lambda x, first, second: second(first(x).relu()), *layers)
    x = noise(2, inputs, side, 7)
    model = exported(module, x)
    quantised = {}
    expected = x
    for name, layer in zip(convolution_names(model), layers, strict=True):
        gains = 60 + 10 * noise(layer.in_channels)  # some values pass the range
        weight = (30 * noise(*layer.weight.shape)).round().clamp(-127, 127)
        scales = (1 + noise(layer.out_channels).abs()) / (3000 * weight[0].numel() ** 0.5)
        bias = layer.bias.detach()
        quantised[name] = in_int8(weight, scales, bias, gains)
        source = expected if expected is x else expected.relu()
        levels = (source * gains[:, None, None]).round().clamp(-128, 127)
        scaled = weight * scales[:, None, None, None]
        expected = F.conv2d(levels, scaled, bias, layer.stride, layer.padding)
    narrow = narrow_layers(graph_of(with_qdq(model, quantised)))
    made = run_on_kernels(model, x, expected.shape, narrow)
    assert [step.endswith("bytes)") for step in made.steps if "convolution" in step] == [True] * 2
    assert np.median(np.abs(made.result - expected.numpy())) < 1e-5
    assert np.abs(made.result - expected.numpy()).max() < 0.02  # a tie may round either way


@needs(Word.BYTES)
@pytest.mark.parametrize(
    ("inputs", "dilation", "method"), [(32, 1, "Winograd"), (64, 3, "Winograd"), (160, 1, "direct")]
)
def test_winograd_on_bytes_is_exact_at_the_extremes_or_is_not_taken(inputs, dilation, method):
    layer = nn.Conv2d(inputs, 48, 3, padding=dilation, dilation=dilation)
    # All channels are alike, so that their products add up to the largest sums that bytes allow.
    x = (200 * noise(2, 1, 47, 46).sign()).repeat(1, inputs, 1, 1)
    weight = (127 * noise(48, 1, 3, 3).sign()).repeat(1, inputs, 1, 1)
    weight[0] = 127
    model = exported(layer, x)
    [name] = convolution_names(model)
    quantised = in_int8(weight, torch.ones(48), torch.zeros(48), torch.ones(inputs))
    expected = F.conv2d(x.clamp(-128, 127).double(), weight.double(), None, 1, dilation, dilation)
    narrow = narrow_layers(graph_of(with_qdq(model, {name: quantised})))
    made = run_on_kernels(model, x, expected.shape, narrow)
    assert any(method in step for step in made.steps)
    assert np.abs(made.result - expected.numpy()).max() < 1e-5 * expected.abs().max()


def test_other_threads_run_while_a_kernel_does(monkeypatch):
    from lfrt.runtime.backends.numba import convolutions

    ticks = []
    ticks_during = []
    kernel = convolutions.convolve_by_tiles

    def watched(*arguments):
        kernel(*arguments)  # the first call may compile
        before = len(ticks)
        for _ in range(40):  # long enough for a busy machine to give the other thread a turn
            board = ctypes.c_int64.from_address(arguments[-1] + 16).value
            ctypes.c_int64.from_address(board + 64 * COUNTERS).value = 0  # all tasks again
            kernel(*arguments)
        ticks_during.append(len(ticks) - before)

    def tick():
        while not ticks_during:
            ticks.append(time.sleep(0.0005))

    monkeypatch.setattr(convolutions, "convolve_by_tiles", watched)
    monkeypatch.setattr("lfrt.runtime.backends.numba.workers.usable_cores", lambda: 1)
    module = Lambda(lambda x, layer: layer(x), nn.Conv2d(64, 64, 3, padding=1))
    ticker = threading.Thread(target=tick, daemon=True)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so that only a release of the GIL lets the other thread run
    try:
        ticker.start()
        compared(module, noise(1, 64, 200, 200))
    finally:
        sys.setswitchinterval(interval)
    assert ticks_during[0] > 0


OF_ANY_CPU = "drawn_convolution or in_place or drawn_graph or attention"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an x86 CPU")
def test_the_same_kernels_run_on_avx2():
    features = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    check = "from lfrt.kernels.layers.simd import PRODUCT_VECTORS; assert PRODUCT_VECTORS == 1"
    files = [__file__, __file__.replace("test_layers", "test_layer_graphs")]
    program = f"{check}; import pytest; exit(pytest.main([*{files}, '-q', '-k', '{OF_ANY_CPU}']))"
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=WITH_CHECKOUT | features,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


ARM_PROGRAM = """
import llvmlite.binding as llvm
from lfrt.kernels.layers import attention, convolution, pixelwise, pointwise
from tests.kernels import test_layer_graphs
test_layer_graphs.test_every_kernel_takes_part()
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
arm = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+neon")
for kernel in (
    convolution.convolve_by_tiles, convolution.convolve_directly, pixelwise.run_program,
    pointwise.combine, pointwise.sum_planes, pointwise.copy_values, attention.attend,
):
    [text] = kernel.inspect_llvm().values()
    assert "llvm.x86" not in text, kernel
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = arm.triple, str(arm.target_data)
    print(arm.emit_assembly(module).count("fmla"))
"""


@pytest.mark.slow
def test_the_same_kernels_compile_for_arm(tmp_path):
    """They are first made for a CPU with no features, and so hold no instruction of x86's own."""
    features = {"NUMBA_CPU_NAME": "generic", "LFRT_CACHE": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", ARM_PROGRAM], env=WITH_CHECKOUT | features
    )
    assert min(map(int, printed.split()[:2])) > 24
