"""Each technique lowers the error that it is meant to."""

import numpy as np
import pytest
import torch
from torch import nn

from lfrt.calibration import ranges, search
from lfrt.calibration.fine_tuning import fine_tune
from lfrt.calibration.layers import QuantisableConv
from lfrt.calibration.qdq import with_qdq
from lfrt.calibration.rounding import correct_biases, round_with_feedback
from lfrt.calibration.sensitivity import Sample, harms, relative_error
from lfrt.calibration.simulator import Simulator
from lfrt.calibration.statistics import observe
from lfrt.export.frontend.convert import convert
from lfrt.export.planes import graph_inputs
from lfrt.graphs.graph import to_proto
from lfrt.runtime.backends.onnxruntime import open_session
from tests.support.networks import Lambda, luma, source_of


@pytest.fixture(scope="module")
def converted():
    def forward(x, first, a, b, c, last):
        x = first(x).relu()
        return last((c(b(a(x).relu()).relu()) + x).relu())

    inner = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 16, 1), nn.Conv2d(16, 8, 3, 1, 1, groups=1)
    network = Lambda(forward, nn.Conv2d(4, 8, 1), *inner, nn.Conv2d(8, 49, 1))
    with torch.no_grad():  # channels of very different sizes, which the next layer undoes
        spread = torch.logspace(-1, 0, 16)
        inner[1].weight *= spread[:, None, None, None]
        inner[1].bias *= spread
        inner[2].weight /= spread[:, None, None]
    return convert(source_of(network, layout="stack"))[0]


@pytest.fixture
def setup(converted):
    torch.manual_seed(0)
    frames = [
        graph_inputs({"views": luma(24, 24, seed=seed)}, converted.description) for seed in range(8)
    ]
    model = to_proto(converted.graph, dict.fromkeys(("views", "dense"), (np.float32, None)))
    simulator = Simulator(model.SerializeToString(), frames[0])
    statistics = observe(simulator, frames)
    search._set_ranges(simulator, statistics, "min/max")
    search._enable(simulator.layers)
    return simulator, frames, statistics, model.SerializeToString()


def error(simulator, frames):
    with torch.no_grad():
        return np.mean([relative_error(simulator, Sample(frame, 1)) for frame in frames])


def test_the_first_and_last_layers_stay_in_float(setup):
    assert [layer.module for layer in setup[0].layers] == ["layers.1", "layers.2", "layers.3"]


def test_the_qdq_graph_is_what_was_simulated(setup):
    simulator, frames, _, model = setup
    quantised = with_qdq(model, {layer.name: layer.freeze() for layer in simulator.layers})
    [result] = open_session(quantised).run(None, frames[0])
    assert np.mean((result - simulator.run(frames[0]).numpy()) ** 2) < error(simulator, frames) / 50


def test_equalisation(setup):
    simulator, frames, *_ = setup
    equalised = error(simulator, frames)
    for layer in simulator.layers:
        layer.log_gains.fill_(layer.log_gains.min())
    assert equalised < error(simulator, frames) / 2


def test_rounding_with_feedback(setup):
    simulator, frames, statistics, _ = setup

    def only_weights(layer, x):
        levels, steps = layer.integers()
        return layer.convolve(x * layer.log_gains.exp()[:, None, None], levels * steps, layer.bias)

    exact = simulator.run(frames[0], QuantisableConv.in_float)
    nearest = (simulator.run(frames[0], only_weights) - exact).square().mean()
    for layer in simulator.layers:
        round_with_feedback(layer, statistics.moments[layer])
    assert (simulator.run(frames[0], only_weights) - exact).square().mean() < nearest / 2


def test_bias_correction(setup):
    simulator, frames, *_ = setup
    before = error(simulator, frames)
    correct_biases(simulator, frames)
    assert error(simulator, frames) < 0.9 * before


def test_fine_tuning_needs_no_ground_truth(setup):
    simulator, frames, *_ = setup
    before = error(simulator, frames[6:])
    fine_tune(simulator, [Sample(frame, 1e-3) for frame in frames[:6]], 60, str)
    assert error(simulator, frames[6:]) < 0.8 * before


def test_harms_predict_what_each_layer_does_alone(setup):
    simulator, frames, statistics, _ = setup
    for layer in simulator.layers:
        round_with_feedback(layer, statistics.moments[layer])
    for layer, harm in harms(simulator, [Sample(frame, 1) for frame in frames]).items():
        search._enable([*simulator.layers, layer], len(simulator.layers))
        assert harm == pytest.approx(error(simulator, frames), rel=0.4)


def test_only_min_max_spends_its_levels_on_an_outlier():
    values = torch.randn(2_000_000, generator=torch.Generator().manual_seed(0)).abs()
    counts = torch.cat([values, torch.tensor([20.0])]).histc(ranges.BINS)[None]
    clips = {name: float(method(counts)) * 20 for name, method in ranges.METHODS.items()}
    assert clips.pop("min/max") == 20
    assert all(2.5 < clip < 7 for clip in clips.values()), clips
