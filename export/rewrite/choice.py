"""Whether to use the rewrites: they must be right at every size, and worth their copies."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import onnx_ir as ir

from lfrt.core.aliases import Arrays, Size
from lfrt.export.rewrite import rewrite
from lfrt.export.size_dependence import far_thresholds
from lfrt.export.staging.costs import time_estimate
from lfrt.graphs.evaluation import GraphError, infer_shapes
from lfrt.graphs.graph import (
    Graph,
    Input,
    Values,
    dependants,
)
from lfrt.runtime.bundle.manifest import AS_TRACED

LARGEST_PROBE = 48 * 48  # the rewrites hold an index for every value of a tensor
LARGEST_INDEXED = 25e6  # values in one tensor
# These sizes, in steps of the sides' multiple, show which shapes are affine in H and W.
PROBED_STEPS = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 3), (290, 4), (5, 3001))
WORTH_REWRITING = 0.96  # of the traced graph's cost: a closer estimate is as often wrong as right
SLOWER = f"{AS_TRACED}the whole graph, because its rewritten form would copy as much as it saves"


def cheaper_graph(
    traced: ir.Graph,
    inputs_at: Callable[[Size], Arrays],
    size: Size,
    step: int,
    *,
    fixed: bool = False,
) -> Iterator[tuple[ir.Graph, Counter[str]]]:
    """The rewritten graph and the traced one, from the cheaper.

    An unrolled loop over pixels holds only at `size`, so a graph that still has one is left out.
    """
    candidates = [(traced, Counter[str]())]
    if len(traced.inputs) == 1 and _is_small_enough(traced, inputs_at, size):
        values = infer_shapes(traced, inputs_at(size))
        irregular = (
            set() if fixed else _cut_short(traced, values) | _steered_from_afar(traced, size)
        )
        if not (fixed or unrolled_line(traced)):
            irregular |= _irregular(traced, inputs_at, size, step)
        rewritten, rules = rewrite(traced, values, irregular)
        estimate = time_estimate(
            rewritten, infer_shapes(rewritten, inputs_at(size), only_shapes=True)
        )
        if estimate <= WORTH_REWRITING * time_estimate(traced, values):
            candidates.insert(0, (rewritten, rules))
        else:
            candidates = [(traced, Counter([SLOWER])), (rewritten, rules)]
    return (candidate for candidate in candidates if not unrolled_line(candidate[0]))


def _is_small_enough(traced: Graph, inputs_at: Callable[[Size], Arrays], size: Size) -> bool:
    if math.prod(size) > LARGEST_PROBE:
        return False
    values = infer_shapes(traced, inputs_at(size), only_shapes=True)
    return max(array.size for array in values.values()) <= LARGEST_INDEXED


def unrolled_line(graph: Graph) -> str | None:
    """That of a loop over pixels, if the graph has one."""
    return next(
        (node.meta["unrolled"] or "its start" for node in graph if "unrolled" in node.meta), None
    )


def _cut_short(traced: Graph, values: Values) -> set[Input]:
    """Slices that end beyond this small frame."""
    found: set[Input] = set()
    for node in traced:
        if node.op_type == "Slice":
            source, starts, ends, *more = node.inputs
            axes = values[more[0]] if more and more[0] else range(len(values[starts]))
            for *bounds, axis in zip(values[starts], values[ends], axes, strict=True):
                if any(values[source].shape[axis] < abs(int(end)) < 2**31 - 1 for end in bounds):
                    found.add(node.outputs[0])
    return found


def _steered_from_afar(traced: Graph, size: Size) -> set[Input]:
    """Movements that do something else on a frame that is larger than this one."""
    thresholds = [node.outputs[0] for node in far_thresholds(traced, min(size))]
    pictures = dependants(traced)
    steering = dependants(traced, thresholds) - pictures
    return {
        n.outputs[0]
        for n in traced
        if n.outputs[0] in pictures and not steering.isdisjoint(n.inputs)
    }


def _irregular(
    traced: Graph, inputs_at: Callable[[Size], Arrays], size: Size, step: int
) -> set[Input]:
    """Tensors with a side that is not a + b·H + c·W + d·H·W, such as a half or a fixed crop."""
    sizes = [(size[0] + rows * step, size[1] + columns * step) for rows, columns in PROBED_STEPS]
    try:
        inferred = [
            infer_shapes(traced, inputs_at(frame_size), only_shapes=True) for frame_size in sizes
        ]
    except GraphError:
        return set()
    found = set()
    for value in dependants(traced):
        shapes = (values[value].shape for values in inferred)
        for base, down, across, both, *others in zip(*shapes, strict=True):
            mixed = both - down - across + base
            expected = [
                base + rows * (down - base) + columns * (across - base) + rows * columns * mixed
                for rows, columns in PROBED_STEPS[4:]
            ]
            if others != expected:
                found.add(value)
    return found
