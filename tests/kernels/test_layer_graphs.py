"""Drawn graphs on the numba back end, whose lowering depends on every size and arrangement."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F  # noqa: N812

from tests.support.drawing import drawn
from tests.support.layer_graphs import compared, noise
from tests.support.networks import Lambda


def convolved(x, outputs, taps=3, groups=1):
    groups = int(groups)
    weight = noise(
        outputs, x.shape[1] // groups, taps, taps, scale=1 / (taps * int(x.shape[1]) ** 0.5)
    )
    return F.conv2d(x, weight, noise(outputs), 1, taps // 2, 1, groups)


def like(x, other):
    """An earlier tensor if it has this shape, and else one that is made from this."""
    return other if other.shape == x.shape else x.flip(1)


def beside(x, other):
    fits = other.shape[0] == x.shape[0] and other.shape[2:] == x.shape[2:]
    return other if fits and other.shape[1] < 100 else x[:, :3]


def warped(x, other, padding, corners):
    grid = torch.stack([x[:, 0], like(x, other)[:, -1]], -1).clamp(-1.3, 1.3)
    smooth = F.avg_pool2d(x[:, :3], 3, 1, 1)  # so that the grid's own rounding matters little
    return F.grid_sample(smooth, grid / 4 + 0.9, "bilinear", padding, corners)


def shuffled(x, n):
    return F.pixel_shuffle(convolved(x, 4 * n), 2)[:, :, : x.shape[2] + 2, 1 : x.shape[3] + 2]


def transposed(x, n):
    weight = noise(x.shape[1], n, 4, 4, scale=(4 * int(x.shape[1])) ** -0.5)
    return F.conv_transpose2d(x, weight, None, 2, 1)[:, :, : x.shape[2] + 1, : x.shape[3] + 3]


def views_as_channels(x):
    return x.reshape(1, -1, *x.shape[2:]) if x.shape[1] < 40 else x[:, :32].unflatten(1, (4, 8))[0]


# Each takes the last tensor, an earlier one, and a number of channels.
LAYERS = {
    "3x3": lambda x, other, n: convolved(x, n),
    "1x1": lambda x, other, n: convolved(x, n, 1),
    "residual": lambda x, other, n: convolved(x, x.shape[1]) + like(x, other),
    "activated residual": lambda x, other, n: x + convolved(x, x.shape[1], 1).relu(),
    "two branches": lambda x, other, n: convolved(x, n, 1) + convolved(x.flip(2), n),
    "depthwise": lambda x, other, n: convolved(x, x.shape[1], 3, x.shape[1]),
    "transposed": lambda x, other, n: transposed(x, n),
    "shuffled": lambda x, other, n: shuffled(x, n),
    "unshuffled": lambda x, other, n: F.pixel_unshuffle(F.pad(x[:, :9], [2] * 4)[..., :6, :6], 2),
    "joined": lambda x, other, n: torch.cat([x[:, :60], beside(x, other)], 1),
    "joined views": lambda x, other, n: torch.cat([x[:2], like(x, other)[:1]]),
    "joined rows": lambda x, other, n: torch.cat([x[:, :, :9], like(x, other)[:, :, :7]], 2),
    "sliced": lambda x, other, n: x[:, x.shape[1] // 3 :],
    "every other channel": lambda x, other, n: x[:, ::2],
    "cropped": lambda x, other, n: F.pad(x, [2] * 4)[:, :, 1::2, 3:],
    "gathered": lambda x, other, n: x[:, torch.arange(n) * 7 % x.shape[1]],
    "flipped": lambda x, other, n: x.flip(0, 3),
    "turned": lambda x, other, n: x.transpose(2, 3),
    "epipolar": lambda x, other, n: F.pad(x, [0] * 7 + [1]).transpose(0, 2)[:6],
    "channels as rows": lambda x, other, n: F.pad(x[:, :20], [0] * 5 + [1]).transpose(1, 2),
    "views as channels": lambda x, other, n: views_as_channels(x),
    "replicated": lambda x, other, n: F.pad(x, [1, 2, 0, 3], "replicate"),
    "reflected": lambda x, other, n: F.pad(x, [1] * 4, "reflect"),
    "more channels": lambda x, other, n: F.pad(x, [0, 0, 0, 0, 16, 3]),
    "repeated": lambda x, other, n: x[:1].expand(2, -1, -1, -1),
    "activated": lambda x, other, n: F.leaky_relu(x, 0.3),
    "prelu": lambda x, other, n: F.prelu(x, noise(x.shape[1])),
    "gated": lambda x, other, n: x * x.mean((2, 3), keepdim=True).sigmoid() + like(x, other),
    "difference": lambda x, other, n: (like(x, other) - 2 * x).relu(),
    "ramp": lambda x, other, n: x * noise(x.shape[3]) + noise(x.shape[2], 1),
    "formula": lambda x, other, n: (x.abs() + 1).sqrt() / (2 + (-x * x).exp()) - x.clamp(-0.5, 1),
    "extremes": lambda x, other, n: x.minimum(like(x, other)) + x.amax(1, keepdim=True),
    "mean of views": lambda x, other, n: x - x.mean(0, keepdim=True) / 2,
    "pooled": lambda x, other, n: F.max_pool2d(x, 3, 1, 1) - F.avg_pool2d(x, 3, 1, 1),
    "halved": lambda x, other, n: F.avg_pool2d(F.pad(x, [1] * 4), 2),
    "doubled": lambda x, other, n: F.interpolate(x[..., :12, :20], None, 2.0, "bilinear"),
    "warped": lambda x, other, n: warped(x, other, "border", False),
    "warped in zeros": lambda x, other, n: warped(x, other, "zeros", True),
    "library": lambda x, other, n: x.tanh(),
    "chosen": lambda x, other, n: torch.where(x > 0, x, x / 3),
}
CHANNELS = st.sampled_from([1, 2, 3, 8, 13, 16, 32, 48])
STEPS = st.lists(
    st.tuples(st.sampled_from(list(LAYERS)), st.integers(0, 9), CHANNELS), min_size=3, max_size=9
)
SHAPES = st.tuples(st.integers(1, 4), CHANNELS, st.integers(2, 21), st.integers(2, 40))


def check_drawn(steps, shape):
    def forward(x):
        tensors = [x]
        for name, earlier, channels in steps:
            tensors.append(LAYERS[name](tensors[-1], tensors[earlier % len(tensors)], channels))
        return tensors[-1] + 0.5 * like(tensors[-1], tensors[len(tensors) // 2])

    note(f"{steps}, {shape}")
    x = noise(*shape)
    compared(Lambda(forward), x, 2e-4)


@drawn(80)
@given(STEPS, SHAPES)
def test_a_drawn_graph_matches(steps, shape):
    check_drawn(steps, shape)


@pytest.mark.slow
@drawn(1500)
@given(STEPS, SHAPES)
def test_many_more_match(steps, shape):
    check_drawn(steps, shape)


@drawn(25)
@given(
    st.tuples(*[st.integers(1, 3)] * 2, st.integers(6, 210), st.integers(2, 90)),
    st.sampled_from([3, 16, 40, 70]),
    st.sampled_from(["none", "mask", "keys", "each head"]),
)
def test_attention_matches_at_odd_sizes(sizes, depth, kind):
    batch, heads, queries, keys = sizes
    near = (torch.arange(queries)[:, None] % keys - torch.arange(keys)).abs() < 4
    bias = {
        "none": 0,
        "mask": torch.where(near, 0, -torch.inf),
        "keys": noise(keys),
        "each head": noise(heads, queries, keys),
    }[kind]

    def forward(x):
        scores = x[:, :, :queries] @ x[:, :, -keys:].transpose(2, 3) / depth**0.5
        return (scores + bias).softmax(-1) @ x[:, :, :keys, 1:]

    steps = compared(Lambda(forward), noise(batch, heads, queries + keys, depth)).steps
    assert f"attention of {queries} queries to {keys} keys" in steps


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(7, 16, 32), (203, 21, 80), (2, 96, 16)])
def test_a_linear_layer_is_a_convolution(tokens, inputs, outputs):
    def forward(x):
        wide = (x @ noise(inputs, outputs) + noise(outputs)).relu()
        return (wide + wide @ noise(outputs, outputs, scale=0.1)).reshape(1, tokens, -1).softmax(1)

    steps = compared(Lambda(forward), noise(tokens, inputs), 1e-4).steps
    assert f"convolution {outputs} to {outputs}, 1x1 (direct)" in steps


def test_every_kernel_takes_part():
    def forward(x, wide, narrow):
        features = wide(x.sigmoid())
        features = narrow(features * features.mean((2, 3), keepdim=True))
        features = (features @ features.flip(1)).softmax(-1) @ features
        return features.permute(3, 0, 2, 1).flatten(1).tanh()

    module = Lambda(forward, nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(32, 16, 1))
    steps = " ".join(compared(module, noise(2, 16, 12, 12)).steps)
    kinds = "pixelwise", "Winograd", "mean", "pointwise", "direct", "attention", "copy", "library"
    for kind in kinds:
        assert kind in steps
