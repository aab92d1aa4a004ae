"""A graph is compared with its module at other sizes, before it may claim any.

The trace proves which frames take the same way through the module. These comparisons cover what
it cannot: its translation, the rewrites, an unrolled loop, and the very smallest frames.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lfrt.core.aliases import Size
from lfrt.core.errors import Error, brief
from lfrt.export.checks.cases import generated_case
from lfrt.export.frontend.converted import Converted
from lfrt.export.frontend.sites import at
from lfrt.export.frontend.tracing.sides import MIN_SIDE, IrregularError
from lfrt.export.rewrite.choice import unrolled_line
from lfrt.export.staging.costs import time_estimate
from lfrt.graphs.evaluation import GraphError
from lfrt.graphs.graph import MOVEMENT, POINTWISE, READS_SHAPE, Graph, dependants
from lfrt.runtime.bundle.sizes import holds

CHECKED_SIZE = (41, 31)
# Together they have each side under LEAST_SIDE, on each axis.
TINY_SIZES = ((1, 1), (1, 9), (9, 1), (2, 7), (7, 2), (3, 6), (6, 3), (4, 5), (5, 4))
LONGEST_THIN = 4099
SHORTEST_THIN = 200
AFFORDABLE_WORK = 2e10  # multiply-adds, for one frame
AFFORDABLE_VALUES = 5e7  # in one tensor
# Coordinates in float32 are rounded by up to 2^-12 pixels that far out, in PyTorch as in a graph.
THIN_ERROR = 2e-3
# These mean the same at every size.
REGULAR = (
    (MOVEMENT - {"GatherElements", "GatherND", "ScatterElements", "ScatterND"})
    | POINTWISE
    | READS_SHAPE
    | {"Conv", "ConvTranspose", "MatMul", "ReduceMean"}
)


def fault(converted: Converted, size: Size, allowed_error: float = 0) -> str | None:
    """How the graph differs from the module at that size, if it does."""
    case = generated_case(converted.source, size, exact=True)
    try:
        check = case.compare(converted.run(case.reference.inputs), converted.fp32_floor)
    except (GraphError, ValueError) as error:
        return f"its graph does not run on {size[1]}x{size[0]} views ({brief(error, 160)})"
    if check.passed or check.error < allowed_error:
        return None
    return f"its graph differs by {check.error:.1e} of the range on {size[1]}x{size[0]} views"


def with_evidence(converted: Converted, traced: Graph, example: Size) -> Converted:
    """With the sizes that it may claim. `traced` is the graph before the rewrites, and `example`
    the size at which it was traced. Raises IrregularError."""
    source = converted.source
    had_loops = unrolled_line(traced) is not None
    _refuse_running_sums(converted)
    height, width = source.trial(*CHECKED_SIZE)
    sizes = [((height, width), 0.0)]
    if source.branch and _is_affordable(converted, example):  # the module itself takes this one
        sizes.append((example, THIN_ERROR))
    if had_loops or not all(node.op_type in REGULAR for node in traced):
        sizes += [(size, THIN_ERROR) for size in _thin_sizes(converted, had_loops)]
    for size, allowed_error in sizes:
        if found := fault(converted, size, allowed_error):
            raise IrregularError(found)
    terms = [source.branch.condition] if source.branch else []
    if (minimum := _minimum_side(converted)) > source.description.multiple:
        terms.append(f"height >= {minimum} and width >= {minimum}")
    return replace(converted, sizes=" and ".join(terms) or None)


def _refuse_running_sums(converted: Converted) -> None:
    sums = [node for node in converted.graph if node.op_type == "CumSum"]
    pictures = dependants(converted.graph)
    step = converted.source.granularity
    sides = (16 * step, 32 * step) if sums else ()
    inferred = [converted.infer_shapes(side, side, 2, only_shapes=True) for side in sides]
    for node in sums:
        source, axis = node.inputs
        lengths = {values[source].shape[values[axis].item()] for values in inferred}
        if source in pictures and len(lengths) > 1:
            raise IrregularError(
                f"the rounding of its running sum{at(node.meta.get('line', ''))} grows with the "
                "frame"
            )


def _is_affordable(converted: Converted, size: Size) -> bool:
    values = converted.infer_shapes(*size, converted.description.grid.view_count, only_shapes=True)
    largest = max(array.size for array in values.values())
    return (
        time_estimate(converted.graph, values) <= AFFORDABLE_WORK and largest <= AFFORDABLE_VALUES
    )


def _thin_sizes(converted: Converted, had_loops: bool) -> Iterator[Size]:
    """One along each axis, as long as can be afforded."""
    step = max(converted.description.multiple, converted.source.granularity)
    breadth = 2 * step if had_loops else max(MIN_SIDE, 2 * step)  # Python visits every pixel
    for axis in (0, 1):
        length = LONGEST_THIN
        while length >= SHORTEST_THIN:
            long = -(-length // step) * step
            size = (long, breadth) if axis == 0 else (breadth, long)
            try:
                if _is_affordable(converted, size):
                    yield size
                    break
            except GraphError:  # it takes no frame this narrow
                breadth *= 2
            length = length // 2 | 1


def _minimum_side(converted: Converted) -> int:
    """The trace says nothing of the smallest frames, so each is compared."""
    source = converted.source
    multiple = converted.description.multiple
    padded = dict.fromkeys(tuple(map(source.description.padded, size)) for size in TINY_SIZES)
    minimum = 1
    for height, width in [*padded, (multiple, 3 * multiple), (3 * multiple, multiple)]:
        if source.branch and not holds(source.branch.condition, height, width):
            continue
        try:
            with np.errstate(all="ignore"):
                is_right = fault(converted, (height, width)) is None
        except Error:  # the module itself fails
            is_right = False
        if not is_right:
            minimum = max(minimum, min(height, width) + 1)
    return minimum
