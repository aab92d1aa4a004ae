"""A source as one graph over planes: a module's `forward`, a model's parts, or an ONNX file."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core.aliases import Arrays, Size
from lfrt.core.grid import GridShape
from lfrt.export.frontend.adapter import from_port, output_views, to_port
from lfrt.export.frontend.onnx_file import FILE_INPUT, FILE_OUTPUT, OnnxFile
from lfrt.export.frontend.sites import at
from lfrt.export.frontend.sources import Branch, Source
from lfrt.export.frontend.tracing.sides import IrregularError, Side, SymbolicShape, example_of
from lfrt.export.frontend.tracing.trace import Trace, trace
from lfrt.export.planes import positions_input, result_names
from lfrt.export.rewrite.choice import cheaper_graph
from lfrt.graphs.evaluation import blank
from lfrt.graphs.graph import Builder, Graph
from lfrt.model import DENSE, POSITIONS, VIEWS, Description, Part, Port

# Primes, so that the result of a loop over pixels shows which of its axes are the frame's.
TRACED_SIZE = (11, 13)
TRACED_VIEWS = 3
# They end the names by which a part knows its tensors.
WHOLE_FRAME_SUFFIX = ".whole"
PER_VIEW_SUFFIX = ".each"


class Traced(NamedTuple):
    graph: ir.Graph
    fired: Counter[str]
    branch: Branch | None = None  # if other frames take other ways through the module


def traced_size(description: Description) -> Size:
    return TRACED_SIZE[0] * description.multiple, TRACED_SIZE[1] * description.multiple


def trace_source(source: Source, size: Size) -> Traced:
    """For any frame that takes the same way as one of this size, or for the source's only size."""
    if isinstance(source.network, OnnxFile):
        return Traced(_around_file(source, source.network), Counter())
    if source.description.parts:
        return _PartTracer(source).traced()
    description = source.description
    sides = source.size or _sides(size, description.multiple)
    shapes: dict[str, SymbolicShape] = {VIEWS: [description.cameras, description.planes, *sides]}
    if description.takes_positions:
        shapes[POSITIONS] = [Side("wanted", TRACED_VIEWS), 2]
    recording = trace(source.adapter, source.network, list(shapes.values()))
    _refuse_one_size(recording)
    condition = recording.sides.condition()
    branch = Branch(condition, recording) if condition else None
    return Traced(
        recording.to_onnx(list(shapes), result_names(description)), recording.fired, branch
    )


def _sides(size: Sequence[int], factor: int, prefix: str = "") -> list[Side]:
    return [
        Side(f"{prefix}{name}", n, factor)
        for name, n in zip(("height", "width"), size, strict=True)
    ]


def _refuse_one_size(recording: Trace) -> None:
    if pinned := recording.sides.pinned():
        raise IrregularError(
            f"it needs a side as a plain number, or one size only{at(pinned.line)}"
        )


def part_tensor_names(part: Part) -> tuple[list[str], list[str]]:
    """A part's tensors. Those that hold the whole frame or a few views get a name of their own."""
    inputs = [
        name + WHOLE_FRAME_SUFFIX * (index in part.whole) for index, name in enumerate(part.inputs)
    ]
    if not part.per_view:
        return inputs, list(part.outputs)
    return [inputs[0] + PER_VIEW_SUFFIX, *inputs[1:]], [
        name + PER_VIEW_SUFFIX for name in part.outputs
    ]


class _PartTracer:
    """Between the parts, an enlarged picture is packed on the views' grid, like every result."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._description = description = source.description
        self._size = traced_size(description)
        self._builder = Builder()
        self._fired = Counter[str]()
        self._shapes = {VIEWS: [description.cameras, description.planes, *self._size]}
        self._shapes |= {
            n: list(a.shape) for n, a in positions_input(description, TRACED_VIEWS).items()
        }
        self._values = {name: self._builder.input(name) for name in self._shapes}
        self._enlarged: set[str] = set()

    def traced(self) -> Traced:
        for part in self._description.parts:
            self._add(part)
        results = [self._values[name] for name in result_names(self._description)]
        return Traced(self._builder.finish(results), self._fired)

    def _run(self, part: Part, *tensors: Tensor) -> list[Tensor]:
        scale = self._description.scale
        large = (
            functional.pixel_shuffle(tensor, scale) if name in self._enlarged else tensor
            for name, tensor in zip(part.inputs, tensors, strict=True)
        )
        returned = getattr(self._source.network, part.method)(*large)
        results = []
        for name, tensor in zip(
            part.outputs, [returned] if isinstance(returned, Tensor) else returned, strict=True
        ):
            if example_of(tensor.shape[2]) > self._size[0]:
                self._enlarged.add(name)
                tensor = functional.pixel_unshuffle(tensor, scale)
            self._shapes[name] = list(map(example_of, tensor.shape))
            results.append(tensor)
        return results

    def _shape(self, part: Part, index: int) -> SymbolicShape:
        name = part.inputs[index]
        batch, channels, *size = self._shapes[name]
        if name == POSITIONS:
            return [Side("wanted", batch), channels]
        if size == [1, 1]:
            return self._shapes[name]
        multiple = self._description.multiple
        reduction = round(self._size[0] / size[0])
        prefix = "frame_" * (index in part.whole)
        if multiple % reduction:  # its sides are rounded, so they are symbols of their own
            sides = _sides(size, 1, f"{prefix}over_{reduction}_")
        else:
            sides = _sides(size, multiple // reduction, prefix)
        return [
            Side("wanted", TRACED_VIEWS) if part.per_view and not index else batch,
            channels,
            *sides,
        ]

    def _add(self, part: Part) -> None:
        builder = self._builder
        (inputs, outputs) = part_tensor_names(part)
        shapes = [self._shape(part, index) for index in range(len(inputs))]
        recording = trace(partial(self._run, part), self._source.network, shapes)
        if broken := recording.sides.assumptions():
            raise IrregularError(f"its part {part.method} branches on a size{at(broken[0].line)}")
        if part.per_view:
            # Read H and W from a shared input, so that size arithmetic runs once.
            recording.sides.read_from_the_last_input()
            for name in part.outputs:
                self._shapes[name][0] = self._description.grid.view_count
        graph = recording.to_onnx([f"in{n}" for n in range(len(inputs))], outputs)
        self._fired += recording.fired
        first_shape = self._shapes[part.inputs[0]]
        if not part.per_view and part.reach is not None and tuple(first_shape[2:]) == self._size:
            multiple = self._description.multiple
            probed = self._size if multiple == 1 else (3 * multiple, 5 * multiple)
            graph, rules = next(
                cheaper_graph(graph, partial(_blank, first_shape), probed, multiple)
            )
            self._fired += rules
        for name, alias in zip(part.inputs, inputs, strict=True):
            if alias not in self._values:
                self._values[alias] = builder.named(self._values[name], alias)
        results = builder.inline(graph, [self._values[alias] for alias in inputs])
        for result, name, alias in zip(results, part.outputs, outputs, strict=True):
            self._values[name] = builder.named(builder.named(result, alias), name)


def _blank(like: Sequence[int], size: Size) -> Arrays:
    return {"in0": blank([*like[:2], *size])}


def _converter(
    port: Port, views: GridShape, scale: int, planes: int, size: Size | None, *, inward: bool
) -> ir.Graph:
    """From a port's own form to planes if `inward`, and else back. With no `size`, for any."""
    leading = [views[0] * views[1], planes * scale**2]
    shape: list[int | Side] = [*leading, *(size or _sides(TRACED_SIZE, 1))]
    if inward:
        in_layout = to_port(
            torch.empty([*leading, *(size or TRACED_SIZE)], device="meta"), port, views, scale
        )
        unit = to_port(torch.empty([*leading, 1, 1], device="meta"), port, views, scale)
        names = dict(zip(TRACED_SIZE, ("height", "width"), strict=True))
        shape = [
            length if size or length == factor else Side(names[length // factor], length, factor)
            for length, factor in zip(in_layout.shape, unit.shape, strict=True)
        ]
    change = partial(from_port if inward else to_port, port=port, views=views, scale=scale)
    return trace(change, nn.Module(), [shape]).to_onnx([FILE_INPUT], [FILE_OUTPUT])


def _around_file(source: Source, file: OnnxFile) -> ir.Graph:
    description = source.description
    size = source.size
    builder = Builder()
    input_port = description.inputs[0]
    output_port = description.outputs[0]
    cameras = description.grid.cameras
    views = output_views(output_port, description)
    values = [builder.input(VIEWS)]
    for graph in (
        _converter(input_port, cameras, 1, description.planes, size, inward=False),
        file.graph,
        _converter(output_port, views, description.scale, output_port.channels, size, inward=True),
    ):
        values = builder.inline(graph, values)
    if views != description.grid.result:  # the new ones alone
        cameras_planes = builder.add(
            "Gather", builder.graph.inputs[0], builder.constant(range(output_port.channels)), axis=1
        )
        together = builder.add("Concat", values[0], cameras_planes, axis=0)
        values = [
            builder.add(
                "Gather", together, builder.constant(description.grid.order_of_new_then_captured)
            )
        ]
    return builder.finish([builder.named(values[0], DENSE)])


def in_module_layout(
    inner: Graph, description: Description, size: Size | None, names: tuple[str, str]
) -> ir.Graph:
    """A graph over planes, as one that takes and returns what the module itself does."""
    input_port = description.inputs[0]
    result = description.outputs[0]
    grid = description.grid
    builder = Builder("plain.")
    inward = _converter(input_port, grid.cameras, 1, input_port.channels, size, inward=True)
    [planes] = builder.inline(inward, [builder.input(names[0])])
    # A luma network inside a colour bundle reads only the first plane.
    inputs = [
        builder.add("Concat", *[planes] * (description.planes // input_port.channels), axis=1)
    ]
    inputs += [builder.input(POSITIONS)] if description.takes_positions else []
    dense = builder.inline(inner, inputs, keep_names=True)[0]
    views = output_views(result, description)
    if views != grid.result:
        dense = builder.add(
            "Gather", dense, builder.constant((~grid.is_captured).ravel().nonzero()[0])
        )
    outward = _converter(result, views, description.scale, result.channels, size, inward=False)
    return builder.finish([builder.named(builder.inline(outward, [dense])[0], names[1])])
