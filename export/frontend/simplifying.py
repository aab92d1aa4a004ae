"""Any ONNX model as the plain graph that the rewrites take, by the libraries' own passes."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from lfrt.core.errors import Error
from lfrt.export.frontend.sites import at
from lfrt.graphs.graph import Builder, module_of

LARGEST_FOLDED = 2**16  # values of a result; a larger one is folded only if it takes no more room
CALLER = "lfrt.caller"


def simplified(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Graph:
    """With no functions and no constant nodes. Its tensors get these names, or else ours."""
    _inline_functions(model)
    optimizer.fold_constants(
        model, onnx_shape_inference=True, input_size_limit=2**31, output_size_limit=LARGEST_FOLDED
    )
    ir.passes.Sequential(
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
    )(model)
    for node in model.graph:
        has_subgraph = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if node.domain or has_subgraph:
            where = at(node.meta.get("line", "")) or (module_of(node) and f" in {module_of(node)}")
            raise Error(
                f"lfrt cannot export {node.op_type}{where}: it is a custom operator, a branch or a "
                "loop. Write it with plain tensor operations."
            )
    builder = Builder()
    results = builder.inline(model.graph, list(map(builder.input, inputs)))
    return builder.finish(list(map(builder.named, results, outputs)))


def _inline_functions(model: ir.Model) -> None:
    """The pass hands on a call's text properties, but not the `meta` that has its line."""
    callers = list(model.graph)
    for index, node in enumerate(callers):
        node.metadata_props[CALLER] = str(index)
    passes.InlinePass()(model)
    for node in model.graph:
        if (index_text := node.metadata_props.pop(CALLER, None)) is not None:
            node.meta.update(callers[int(index_text)].meta)
