"""The rewrites. They see only the traced graph, and know no network by name.

`lift` restates the graph as layers over features, where a feature is one H x W plane. Flips,
crops, shuffles and dilation only move features about, so they have no place in that form.
`merge`, `fold` and `activations` simplify the layers, and `emit` writes them as ONNX.
"""

from collections import Counter

from lfrt.export.graph import Graph, Values
from lfrt.export.rewrite.activations import simplify_activations
from lfrt.export.rewrite.emit import to_onnx
from lfrt.export.rewrite.fold import fold_linear_layers
from lfrt.export.rewrite.lift import lift
from lfrt.export.rewrite.merge import merge_siblings
from lfrt.runtime.bundle.manifest import Geometry


def rewrite(
    traced: Graph, geometry: Geometry, inputs: Values, *, prime_sides: bool = False
) -> tuple[Graph, Counter[str]]:
    """An equivalent graph on stacked views, and how often each rule fired.

    With `prime_sides`, the trace holds at the size of `inputs` only, and a length that is a
    multiple of a side is taken to grow with it. The caller must check that guess at another size.
    """
    program = lift(traced, geometry, inputs)
    simplify_activations(program)
    merge_siblings(program)
    fold_linear_layers(program)
    return to_onnx(program, prime_sides)
