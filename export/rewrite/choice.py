"""Whether to use the rewrites: they must be right at every size, and worth their copies."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Set

from lfrt.core.errors import Error
from lfrt.export.graph import Graph, Values
from lfrt.export.rewrite import rewrite
from lfrt.export.staging.costs import time_estimate
from lfrt.runtime.bundle.manifest import AS_TRACED

Size = tuple[int, int]

LARGEST_PROBE = 48 * 48  # the rewrites hold an index for every value of a tensor
# Outlines at these sizes, in steps of the sides' multiple, show which shapes are affine in H and W.
OUTLINED_STEPS = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 3), (290, 4), (5, 3001))
WORTH_REWRITING = 0.96  # of the traced graph's cost: a closer estimate is as often wrong as right
SLOWER = f"{AS_TRACED}the whole graph, because its rewritten form would copy as much as it saves"


def cheaper_graph(
    traced: Graph,
    inputs_at: Callable[[Size], Values],
    size: Size,
    step: int,
    unfitted: Set[str],
    *,
    fixed: bool = False,
) -> Iterator[tuple[Graph, Counter[str]]]:
    """The rewritten graph and the traced one, from the cheaper. `unfitted` tensors hold only at
    `size`, so a graph that still has one is left out."""
    first = traced.inputs[0]
    candidates = [(traced, Counter[str]())]
    if len(traced.inputs) == 1 and math.prod(size) <= LARGEST_PROBE:
        values = traced.outline(inputs_at(size), [first])
        irregular = set() if fixed else _irregular(traced, inputs_at, size, step, values, unfitted)
        rewritten, rules = rewrite(traced, values, irregular)
        estimate = time_estimate(rewritten, rewritten.outline(inputs_at(size), [first]))
        cheaper = estimate <= WORTH_REWRITING * time_estimate(traced, values)
        candidates = (
            [(rewritten, rules), *candidates]
            if cheaper
            else [(traced, Counter([SLOWER])), (rewritten, rules)]
        )
    made_by = {node.output: node for node in traced.nodes}
    for graph, rules in candidates:
        # A tensor that a layout change now makes keeps its name, but not its node.
        literal = {
            n.output
            for n in graph.nodes
            if n.output in unfitted and n.inputs == made_by[n.output].inputs
        }
        if not literal and unfitted.isdisjoint(graph.constants):
            yield graph, rules


def _irregular(
    traced: Graph,
    inputs_at: Callable[[Size], Values],
    size: Size,
    step: int,
    values: Values,
    unfitted: Set[str],
) -> set[str]:
    """Tensors with a side that is not a + b·H + c·W + d·H·W, such as a half or a fixed crop."""
    found = set()
    for node in traced.nodes:  # a slice that this small frame cuts short
        if node.operator == "Slice" and all(name in values for name in node.inputs[1:3]):
            shape, axes = (
                values[node.inputs[0]].shape,
                values[node.inputs[3]] if len(node.inputs) > 3 else range(8),
            )
            for *ends, axis in zip(
                values[node.inputs[1]], values[node.inputs[2]], axes, strict=False
            ):
                if any(shape[axis] < abs(int(end)) < 2**31 - 1 for end in ends):
                    found.add(node.output)
    if unfitted:  # its loops fit no other size, and the tracer has checked everything else
        return found
    try:
        outlines = [
            {
                name: value.shape
                for name, value in traced.outline(
                    inputs_at((size[0] + rows * step, size[1] + columns * step)),
                    traced.inputs,
                    forget=True,
                ).items()
            }
            for rows, columns in OUTLINED_STEPS
        ]
    except (Error, ValueError):
        return found
    for name in traced.dependants(traced.inputs):
        for base, down, across, both, *others in zip(
            *(outline[name] for outline in outlines), strict=True
        ):
            mixed = both - down - across + base
            for (rows, columns), length in zip(OUTLINED_STEPS[4:], others, strict=True):
                if (
                    length
                    != base
                    + rows * (down - base)
                    + columns * (across - base)
                    + rows * columns * mixed
                ):
                    found.add(name)
    return found
