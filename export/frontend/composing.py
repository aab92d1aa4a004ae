"""Graphs that are traced in pieces and then joined: a model's parts, or a user's ONNX file."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.export.frontend import symbolic
from lfrt.export.frontend.adapter import Function, from_port, to_port
from lfrt.export.frontend.sources import OnnxFile, Source
from lfrt.export.frontend.tape.fitting import Size
from lfrt.export.frontend.tape.paths import find_paths
from lfrt.export.frontend.tape.recording import record
from lfrt.export.graph import Graph, Values, blank
from lfrt.export.planes import positions_input, result_names
from lfrt.export.rewrite.choice import cheaper_graph
from lfrt.model import DENSE, POSITIONS, VIEWS, Description, Part, Port

TRACED_SIZE, TRACED_VIEWS = (9, 11), 3


def own_names(part: Part) -> tuple[list[str], list[str]]:
    """A part's tensors. Those that hold the whole frame or a few views get a name of their own."""
    inputs = [
        f"{name}.whole" if index in part.whole else name for index, name in enumerate(part.inputs)
    ]
    if not part.per_view:
        return inputs, list(part.outputs)
    return [f"{inputs[0]}.each", *inputs[1:]], [f"{name}.each" for name in part.outputs]


def trace_parts(source: Source) -> tuple[Graph, Counter[str]]:
    """Between the parts, an enlarged picture is packed on the views' grid, like every result."""
    description, noise = source.description, torch.Generator().manual_seed(0)
    step = description.multiple
    size = (TRACED_SIZE[0], TRACED_SIZE[1]) if step == 1 else (3 * step, 5 * step)
    tensors = {VIEWS: torch.rand(description.cameras, description.planes, *size, generator=noise)}
    tensors |= {n: torch.tensor(a) for n, a in positions_input(description, TRACED_VIEWS).items()}
    whole, fired = Graph(inputs=list(tensors), outputs=result_names(description)), Counter[str]()
    enlarged: set[str] = set()
    for part in description.parts:

        def function(*given: Tensor, part: Part = part) -> list[Tensor]:
            large = (
                functional.pixel_shuffle(t, description.scale) if n in enlarged else t
                for n, t in zip(part.inputs, given, strict=True)
            )
            made = Function(getattr(source.network, part.method))(*large)
            if not isinstance(given[0].shape[2], torch.SymInt):
                enlarged.update(
                    n for n, t in zip(part.outputs, made, strict=True) if t.shape[2] > size[0]
                )
            return [
                functional.pixel_unshuffle(t, description.scale) if n in enlarged else t
                for n, t in zip(part.outputs, made, strict=True)
            ]

        # Copies, since one tensor that is given twice would be traced as one input.
        given = [tensors[name].clone() for name in part.inputs]
        given[0] = given[0][:TRACED_VIEWS] if part.per_view else given[0]
        with torch.no_grad():
            for name, made in zip(part.outputs, function(*given), strict=True):
                tensors[name] = (
                    made[:1].repeat(description.views_out**2, 1, 1, 1) if part.per_view else made
                )
        varying: list[tuple[int, ...]] = [
            (0,) if n == POSITIONS else (2, 3) if t.shape[2:].numel() > 1 else ()
            for n, t in zip(part.inputs, given, strict=True)
        ]
        varying[0] = (0, 2, 3) if part.per_view else varying[0]
        graph, rules = symbolic.trace(Function(function, source.network), given, varying)
        if not part.per_view and part.reach is not None and list(given[0].shape[2:]) == list(size):
            inputs_at = partial(_first_input, graph, given[0].shape[:2])
            graph, more = next(cheaper_graph(graph, inputs_at, size, step, set()))
            rules += more
        inputs, outputs = own_names(part)
        for name, own in zip(part.inputs, inputs, strict=True):
            if own != name and not any(own in node.outputs for node in whole.nodes):
                whole.add("Identity", name, into=own)
        start = len(whole.nodes)
        whole.spliced(graph, inputs, outputs)
        if part.per_view and len(inputs) > 1:  # or all that uses the sides would count as a view's
            for index, node in enumerate(whole.nodes[start:], start):
                if (
                    node.operator == "Shape"
                    and node.inputs == inputs[:1]
                    and node.attributes["start"] >= 2
                ):
                    whole.nodes[index] = replace(node, inputs=inputs[1:2])
        for name, own in zip(part.outputs, outputs, strict=True):
            if own != name:
                whole.add("Identity", own, into=name)
        fired += rules
    return whole, fired


def _first_input(graph: Graph, leading: Sequence[int], size: Size) -> Values:
    return {graph.inputs[0]: blank((*leading, *size))}


def converter(
    port: Port, side: int, scale: int, planes: int, size: Size | None, *, inward: bool
) -> Graph:
    """From a port's own form to planes if `inward`, and else back. With no `size`, for any."""

    def planar(size: Size) -> tuple[int, ...]:
        return (side**2, planes * scale**2, *size)

    def shapes(size: Size) -> Sequence[Sequence[int]]:
        return [
            to_port(torch.empty(planar(size), device="meta"), port, side, scale).shape
            if inward
            else planar(size)
        ]

    def frame_of(graph: Graph, axis: int) -> str:
        """The port's axis that grows with that side, over the factor that it holds."""
        unit, grown = shapes((1, 1))[0], shapes((2 - axis, 1 + axis))[0]
        own = next(index for index, (a, b) in enumerate(zip(unit, grown, strict=True)) if a != b)
        return graph.add(
            "Div", graph.add("Shape", "given", start=own, end=own + 1), graph.constant([unit[own]])
        )

    change: Callable[..., Tensor] = from_port if inward else to_port
    module, names = Function(lambda x: change(x, port, side, scale)), (["given"], ["made"])
    if size:
        return record(module, shapes(size), names, {})[0]
    [path] = find_paths(module, shapes, 1)
    return record(module, shapes(path.sizes[0]), names, path.fits, frame_of=frame_of)[0]


def trace_file(source: Source) -> Graph:
    assert isinstance(source.network, OnnxFile)
    description, graph = source.description, Graph(inputs=[VIEWS], outputs=[DENSE])
    given, made = description.inputs[0], description.outputs[0]
    graph.spliced(
        converter(given, description.views_in, 1, description.planes, source.size, inward=False),
        [VIEWS],
        ["given"],
    )
    graph.spliced(source.network.graph, ["given"], ["made"])
    graph.spliced(
        converter(
            made, description.views_out, description.scale, made.channels, source.size, inward=True
        ),
        ["made"],
        [DENSE],
    )
    return graph


def in_own_layout(
    inner: Graph, description: Description, size: Size | None, names: tuple[str, str]
) -> Graph:
    """A graph over planes, as one that takes and returns what the module itself does."""
    given, result = description.inputs[0], description.outputs[0]
    graph = Graph(
        inputs=[names[0], *[POSITIONS] * description.takes_positions], _serial=inner._serial
    )
    graph.spliced(
        converter(given, description.views_in, 1, given.channels, size, inward=True),
        names[:1],
        ["planes"],
    )
    # A luma network inside a colour bundle reads only the first plane.
    graph.add("Concat", *["planes"] * (description.planes // given.channels), axis=1, into=VIEWS)
    graph.nodes, graph.constants = graph.nodes + inner.nodes, graph.constants | inner.constants
    outward = converter(
        result, description.views_out, description.scale, result.channels, size, inward=False
    )
    graph.spliced(outward, [result.name], names[1:])
    return graph.part(names[1:])
