"""Each rule fires, keeps the result, and leaves near misses alone."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

from lfrt.export.frontend.convert import convert
from lfrt.export.rewrite import activations, emit, fold, merge
from lfrt.export.staging.stages import split_into_stages
from lfrt.graphs.graph import attributes_of, constant_of
from lfrt.model import DENSE, VIEWS
from lfrt.runtime.bundle.manifest import AS_TRACED
from tests.support import foreign_vslfafe
from tests.support.networks import Lambda, error, lively, luma, source_of, tiny_vslfafe

DILATED = "dilated convolution → plain, with the views on the batch axis"
STRIDED = "strided convolution across views → over the stacked views"


def rewritten(network, **geometry):
    """Converted, and checked at two sizes that the conversion never saw."""
    with pytest.MonkeyPatch.context() as patch:  # even where the traced graph would be cheaper
        patch.setattr("lfrt.export.rewrite.choice.time_estimate", lambda *_: 0)
        [converted] = convert(source_of(network, **geometry))
    for size in ((9, 14), (16, 7)):
        views = luma(*size, converted.description.views_in)
        assert error(converted.run({VIEWS: views})[DENSE], converted.source(views)) < 1e-5
    return converted


def on_macpi(forward, *layers, views=2):
    return rewritten(Lambda(forward, *layers), views_in=views, views_out=views, layout="macpi")


def operators(converted):
    return [node.op_type for node in converted.graph]


def kept(converted):
    return [rule.removeprefix(AS_TRACED) for rule in converted.rewrites if AS_TRACED in rule]


def weights(converted):
    return [constant_of(n.inputs[1]).shape for n in converted.graph if n.op_type == "Conv"]


def reaches(converted):
    staged = split_into_stages(converted)
    return [stage.reach for stage in staged.stages]


def assert_static(converted):
    assert not kept(converted)
    moves = {"Slice", "DepthToSpace", "Transpose", "Gather", "Shape", "Pad", "ScatterND"}
    assert not moves & set(operators(converted))
    for node in converted.graph:
        assert set(attributes_of(node).get("dilations", [1])) == {1}
        assert "strides" not in node.attributes


@pytest.mark.parametrize(
    "changes",
    [
        {"over_blend": True},
        {"views_in": 3},
        {"angular_layers": 0},
        {"spatial_layers": 0},
        {"attention": False},
        {"angular": "single"},
    ],
    ids=str,
)
def test_our_network_comes_out_static(changes):
    network = tiny_vslfafe(blocks=1, **changes)
    assert_static(rewritten(network, views_in=network.config.views_in))


@pytest.mark.parametrize(("views", "style"), [(2, "flip"), (2, "rot90"), (3, "flip"), (3, "index")])
def test_someone_elses_network_comes_out_static(views, style):
    converted = rewritten(lively(foreign_vslfafe.Net(views, style)), views_in=views)
    assert_static(converted)
    assert converted.rewrites[merge.RULE] == 2
    assert weights(converted).count((4 * views**2, 4 * views**2, 1, 1)) == 2
    assert max(shape[0] for shape in weights(converted)) == 49
    assert reaches(converted) == [3, 0]


def test_flips_around_a_convolution_mirror_its_weights():
    conv = nn.Conv2d(1, 1, 3, padding=2, dilation=2)
    converted = on_macpi(lambda x, conv: conv(x.flip(2)).flip(2), conv)
    assert_static(converted)
    assert (converted.rewrites["flip removed"], converted.rewrites[DILATED]) == (2, 1)
    [node] = (node for node in converted.graph if node.op_type == "Conv")
    assert (constant_of(node.inputs[1]) == conv.weight.detach().flip(2).numpy()).all()


@pytest.mark.parametrize("axes", [(2,), (3,), (2, 3)])
def test_a_flip_that_is_never_undone_stays(axes):
    converted = on_macpi(lambda x: x.flip(axes))
    assert "Slice" in operators(converted)
    assert reaches(converted) == [None]


def test_a_wider_dilation_keeps_what_the_views_do_not_explain():
    converted = on_macpi(lambda x, conv: conv(x), nn.Conv2d(1, 1, 3, padding=4, dilation=4))
    [node] = (node for node in converted.graph if node.op_type == "Conv")
    assert attributes_of(node)["dilations"] == (2, 2)
    assert reaches(converted) == [2]


def test_a_plain_convolution_on_a_macpi_still_mixes_views():
    converted = on_macpi(lambda x, conv: conv(x), nn.Conv2d(1, 1, 3, padding=1))
    assert DILATED not in converted.rewrites
    assert weights(converted) == [(1, 4, 2, 2)] * 4


def test_a_convolution_across_a_mosaics_seams_stays():
    network = Lambda(lambda x, conv: conv(x), nn.Conv2d(1, 1, 3, padding=1))
    converted = rewritten(network, views_in=2, views_out=2)
    assert kept(converted) == ["Conv, because it does not treat every pixel alike"]
    assert reaches(converted) == [None]


def test_reflected_padding_stays_and_is_still_tiled():
    conv = nn.Conv2d(1, 1, 3, padding=2, dilation=2, padding_mode="reflect")
    converted = on_macpi(lambda x, conv: conv(x), conv)
    assert kept(converted) == ["Conv, because it does not treat every pixel alike"]
    assert reaches(converted) == [1]


def test_an_unknown_operator_stays_between_layout_changes():
    def forward(x, first, second):
        return second(F.max_pool2d(first(x), 3, 1, 1))

    convs = nn.Conv2d(1, 3, 3, padding=2, dilation=2), nn.Conv2d(3, 1, 3, padding=2, dilation=2)
    converted = on_macpi(forward, *convs)
    assert kept(converted) == ["MaxPool, because no rule takes it"]
    assert converted.rewrites[DILATED] == 2
    assert operators(converted).count("Transpose") == 2
    assert reaches(converted) == [3]


def test_depthwise_convolutions_keep_their_groups():
    convs = (
        nn.Conv2d(1, 4, 1),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4),
        nn.Conv2d(4, 1, 1),
    )
    converted = on_macpi(lambda x, a, b, c: c(b(a(x))), *convs)
    assert_static(converted)
    assert (4, 1, 3, 3) in weights(converted)


def test_epi_convolutions_and_one_dimensional_shuffles():
    def forward(x, conv):
        def along_rows(y):
            z = conv(y)
            return z.permute(0, 2, 3, 1).reshape(1, 1, z.shape[2], -1)

        return along_rows(x) + along_rows(x.transpose(2, 3)).transpose(2, 3)

    converted = on_macpi(forward, nn.Conv2d(1, 2, (1, 4), (1, 2), (0, 1)))
    assert not kept(converted)
    assert not {"Slice", "Transpose"} & set(operators(converted))
    assert reaches(converted) == [1]


def branches(count):
    return [nn.Conv2d(1, 1, 2, 2) for _ in range(count)]


def test_branches_that_meet_are_merged_with_their_own_slopes():
    def forward(x, *convs):
        parts = [F.leaky_relu(conv(x), 0.1 * n) for n, conv in enumerate(convs)]
        return F.pixel_shuffle(torch.cat(parts, 1), 2)

    converted = on_macpi(forward, *branches(4))
    assert (converted.rewrites[merge.RULE], converted.rewrites[STRIDED]) == (1, 4)
    assert weights(converted) == [(4, 4, 1, 1)]
    assert operators(converted).count("PRelu") == 1


def test_branches_that_go_separate_ways_are_not_merged():
    def forward(x, a, b, c, d):
        return F.pixel_shuffle(c(a(x).relu()) + d(b(x).relu()), 2)

    converted = on_macpi(forward, *branches(2), *(nn.Conv2d(1, 4, 3, padding=1) for _ in "cd"))
    assert merge.RULE not in converted.rewrites


def test_a_chain_of_matrices_is_folded():
    converted = on_macpi(lambda x, a, b: b(a(x)), nn.Conv2d(1, 9, 1), nn.Conv2d(9, 1, 1))
    assert converted.rewrites[fold.RULE] == 1
    assert weights(converted) == [(1, 1, 1, 1)]


@pytest.mark.parametrize(
    ("forward", "layers"),
    [
        (lambda x, a, b: b(a(x).relu()), [(1, 4, 1), (4, 1, 1)]),
        (lambda x, a, b: b(a(x)), [(1, 4, 1), (4, 1, 3, 1, 2, 2)]),
        (lambda x, a, b: b(y := a(x)) * y[:, :1], [(1, 4, 1), (4, 1, 1)]),
        (
            lambda x, a, b, c, d: d(c(b(a(x).relu())).relu()),
            [(1, 8, 1), (8, 1, 1), (1, 8, 1), (8, 1, 1)],
        ),
    ],
    ids=["activation between", "bias would leak into padding", "second reader", "bottleneck"],
)
def test_chains_that_must_not_be_folded(forward, layers):
    converted = on_macpi(forward, *(nn.Conv2d(*layer) for layer in layers))
    assert fold.RULE not in converted.rewrites


@pytest.mark.parametrize(("kernel", "fires"), [(1, True), (3, False)])
def test_only_a_1x1_over_a_concatenation_is_accumulated(kernel, fires):
    def forward(x, a, b, fuse):
        first = a(x).relu()
        return fuse(torch.cat([first, b(first).relu()], 1))

    fuse = nn.Conv2d(6, 1, kernel, padding=kernel - 1, dilation=2)
    converted = on_macpi(forward, nn.Conv2d(1, 3, 1), nn.Conv2d(3, 3, 1), fuse)
    assert (emit.ACCUMULATED in converted.rewrites) == fires
    assert ("Concat" in operators(converted)) != fires


@pytest.mark.parametrize(("slopes", "operator"), [(1, "LeakyRelu"), (3, "PRelu")])
def test_only_a_one_slope_prelu_becomes_a_leaky_relu(slopes, operator):
    layers = nn.Conv2d(1, 3, 1), nn.PReLU(slopes), nn.Conv2d(3, 1, 1)
    converted = on_macpi(lambda x, a, b, c: c(b(a(x - 0.5))), *layers)
    assert operator in operators(converted)
    assert converted.rewrites[activations.RULE] == (slopes == 1)


def test_a_mean_over_the_frame_splits_the_graph():
    assert reaches(on_macpi(lambda x: x * x.mean((2, 3), keepdim=True))) == [0, 0]


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x - x.mean(3, keepdim=True),
        lambda x: x / x.amax((2, 3), keepdim=True),
        lambda x: x * x.sum((2, 3), keepdim=True) / (x.shape[2] * x.shape[3]),
    ],
    ids=["rows", "maximum", "sum"],
)
def test_other_reductions_stay_and_are_never_tiled(forward):
    converted = on_macpi(forward)
    assert kept(converted)
    assert reaches(converted) == [None]


def test_the_frames_size_is_never_baked_in():
    converted = on_macpi(lambda x: x * x.shape[3] / 100)
    assert kept(converted) == ["Mul, because it uses the frame's size"]


def test_a_probe_for_shapes_holds_no_picture():
    converted = rewritten(tiny_vslfafe())
    values = converted.infer_shapes(9, 14, 2)
    convolved = [values[n.outputs[0]] for n in converted.graph if n.op_type == "Conv"]
    assert {value.shape[2:] for value in convolved} == {(9, 14), (1, 1)}
    assert not any(any(value.strides) for value in convolved)


def test_a_rewrite_that_would_only_add_copies_is_not_used():
    network = Lambda(lambda x, conv: conv(x), nn.Conv2d(1, 1, 3, padding=1))
    [converted] = convert(source_of(network, views_out=2))
    assert "copy as much as it saves" in kept(converted)[0]
