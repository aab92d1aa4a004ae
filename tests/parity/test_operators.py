"""The torch back end's operators against ONNX Runtime, in the forms that PyTorch exports."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from lfrt.core.errors import Error
from lfrt.export.frontend.tracing.sides import Side
from lfrt.export.frontend.tracing.trace import trace
from lfrt.graphs.evaluation import Session
from lfrt.graphs.graph import Builder, to_proto
from lfrt.runtime.backends.pytorch import interpreter
from tests.support.networks import Lambda


def assorted(x, norm, linear, conv):
    grid = x[:, :2].permute(0, 2, 3, 1) * 2 - 1
    pointwise = (F.elu, F.gelu, F.hardsigmoid, F.hardswish, F.mish, F.softplus, F.softsign, F.silu)
    results = [
        *(function(4 * x - 2) for function in pointwise),
        x.sqrt() + x.erf() + x.sin() * x.cos() + x.pow(3) + (5 * x).floor() + (5 * x).ceil(),
        torch.where(x > 0.5, -x, x.clamp(min=0.2)) + torch.minimum(x, x.flip(1)),
        *(F.pad(x, (1, 2, 3, 0), mode) for mode in ("constant", "reflect", "replicate")),
        *(F.interpolate(x, scale_factor=2, mode=m) for m in ("nearest", "bilinear", "bicubic")),
        F.interpolate(x, size=(9, 11), mode="bilinear", align_corners=True),
        *(F.grid_sample(x, grid, m, align_corners=False) for m in ("bilinear", "bicubic")),
        F.max_pool2d(x, 3, 2, 1),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x, 2),
        *x.split([1, 3], 1),
        x[:, [3, 0], 1::2, -3:].repeat(1, 2, 1, 1),
        x.softmax(1).amax(2) + x.sum(2) - x.amin(2),
        x @ x.transpose(2, 3),
        norm(x),
        linear(x.mean((2, 3))),
        conv(x[:, None]),
    ]
    return torch.cat([result.flatten() for result in results])


def run_in_torch(graph, x, shape):
    signatures = dict.fromkeys("xy", (np.float32, None))
    parsed = interpreter.parse(to_proto(graph, signatures).SerializeToString())
    tensors = {"x": torch.tensor(x), "y": torch.empty(shape)}
    interpreter.Specialised(parsed, tensors)()
    return tensors["y"].numpy()


@pytest.mark.parametrize("sides", [(6, 8), (Side("height", 22, 2), Side("width", 26, 2))], ids=str)
def test_assorted_operators(sides):
    x = np.random.default_rng(0).random((1, 4, 6, 8), np.float32)
    network = Lambda(assorted, nn.BatchNorm2d(4), nn.Linear(4, 3), nn.Conv3d(1, 2, 3, (2, 1, 1)))
    graph = trace(network, network, [[1, 4, *sides]]).to_onnx(["x"], ["y"])
    expected = Session(graph)({"x": x})["y"]
    np.testing.assert_allclose(network(torch.tensor(x)).detach(), expected, atol=1e-5)
    np.testing.assert_allclose(run_in_torch(graph, x, expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("Hardmax", {}, "no Hardmax"),
        ("MaxPool", {"kernel_shape": [2, 2], "dilations": [2, 2]}, "dilations"),
    ],
)
def test_what_it_lacks_is_refused_by_name(operator, attributes, message):
    builder = Builder()
    graph = builder.finish([builder.add(operator, builder.input("x"), into="y", **attributes)])
    with pytest.raises(Error, match=message):
        run_in_torch(graph, np.zeros((1, 1, 4, 4), np.float32), ())
