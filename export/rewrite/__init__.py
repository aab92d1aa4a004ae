"""The rewrites. They see only the traced graph, and know no network by name.

`lift` restates the graph as layers over features, where a feature is one H x W plane. Flips,
crops, shuffles and dilation only move features about, so they have no place in that form.
`merge`, `fold` and `activations` simplify the layers, and `emit` writes them as ONNX.
"""

from collections import Counter
from collections.abc import Set

import onnx_ir as ir

from lfrt.export.rewrite.activations import simplify_activations
from lfrt.export.rewrite.emit import to_onnx
from lfrt.export.rewrite.fold import fold_linear_layers
from lfrt.export.rewrite.lift import lift
from lfrt.export.rewrite.merge import merge_siblings
from lfrt.graphs.graph import Graph, Input, Values


def rewrite(
    traced: Graph, values: Values, irregular: Set[Input] = frozenset()
) -> tuple[ir.Graph, Counter[str]]:
    """An equivalent graph, and how often each rule fired. The first input is (N, C, H, W).

    `values` are the graph's shapes at one small size. That size shows nothing about the
    `irregular` tensors at other sizes, so they stay as traced.
    """
    program = lift(traced, values, irregular)
    simplify_activations(program)
    merge_siblings(program)
    fold_linear_layers(program)
    return to_onnx(program)
