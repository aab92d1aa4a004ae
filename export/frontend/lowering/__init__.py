"""Rewrites on PyTorch's own trace, of operators that ONNX would spell slowly or TensorRT refuses.

They come before `export.rewrite`, since ONNX loses what an unfold or a search was.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, map_arg

from lfrt.export.frontend.lowering.patterns import RULES, Proposal


def lower(module: GraphModule, arguments: Sequence[Tensor]) -> Counter[str]:
    """Changes the module. The arguments should be noise, so that no difference can hide."""
    recorder = Interpreter(module, garbage_collect_values=False)
    recorder.run(*arguments)
    values, fired = recorder.env, Counter[str]()
    for node in list(module.graph.nodes):
        offers = ((rule, each) for rule, find in RULES.items() for each in find(node, values))
        if taken := next((offer for offer in offers if _holds(offer[1], values)), None):
            rule, proposal = taken
            with module.graph.inserting_before(node):
                lowered = module.graph.call_function(proposal.function, proposal.arguments)
            lowered.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
            values[lowered] = values[node]
            node.replace_all_uses_with(lowered)
            fired[rule] += 1
    for node in list(module.graph.nodes):  # these would keep the replaced nodes alive
        if "_assert_" in str(node.target):
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()
    return fired


def _holds(proposal: Proposal, values: dict[Node, Any]) -> bool:
    try:
        result = proposal.function(*map_arg(proposal.arguments, values.__getitem__))
    except (RuntimeError, ValueError, IndexError):  # the shapes are not the pattern's
        return False
    return _alike(result, values[proposal.replaces])


def _alike(ours: Any, theirs: Any) -> bool:
    if not isinstance(theirs, Tensor):  # a search: its scores, since its picks may be near-ties
        ours, theirs = ours[0], theirs[0]
    return ours.shape == theirs.shape and bool(
        (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()
    )
