"""Rewrites of the trace itself, for patterns that ONNX would no longer show."""

from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from lfrt.export.frontend.tracing.patterns import RULES, Proposal
from lfrt.export.frontend.tracing.replay import Replay
from lfrt.export.frontend.tracing.sides import example_of
from lfrt.export.frontend.tracing.tape import Tape

LARGEST_INPUT = 2**20  # values; the trial keeps every tensor that it needs


def lower(tape: Tape) -> None:
    """The tape must be running. Each proposal is first tried on noise, where nothing can hide."""
    shapes = [list(map(example_of, shape)) for shape in tape.sides.shapes]
    if torch.Size(shapes[0]).numel() > LARGEST_INPUT:
        return
    with _disable_current_modes():
        noise = torch.Generator().manual_seed(0)
        replay = Replay(tape.graph, tape.sides, [torch.rand(s, generator=noise) for s in shapes])
    for node in list(tape.graph.nodes):
        if not node.users or "unrolled" in node.meta:
            continue
        offers = ((rule, proposal) for rule, find in RULES.items() for proposal in find(node))
        if taken := next((offer for offer in offers if _holds(offer[1], node, replay)), None):
            tape.fired[taken[0]] += 1
            _replace(tape, node, taken[1])


def _holds(proposal: Proposal, node: fx.Node, replay: Replay) -> bool:
    with _disable_current_modes():
        try:
            ours = proposal.function(*replay.value(proposal.arguments))
            theirs = replay.value(node)
        except (RuntimeError, ValueError, IndexError):  # the shapes are not the pattern's
            return False
        if not isinstance(theirs, Tensor):  # a search: its scores, since its picks may be near-ties
            ours = ours[0]
            theirs = theirs[0]
        limit = 1e-5 * theirs.abs().max()
        return bool(ours.shape == theirs.shape and (ours - theirs).abs().max() <= limit)


def _replace(tape: Tape, node: fx.Node, proposal: Proposal) -> None:
    tape.modules.append(node.meta["module"])
    with tape.graph.inserting_before(node):
        result = proposal.function(
            *pytree.tree_map_only(fx.Node, tape.tensor_for, proposal.arguments)
        )
    tape.modules.pop()
    if isinstance(result, Tensor):
        new: Any = tape.operand(result)
        new.meta["was"] = proposal.function.__name__, proposal.arguments
        node.replace_all_uses_with(new)
        return
    for item in list(node.users):
        item.replace_all_uses_with(tape.operand(result[item.args[1]]))  # type: ignore[arg-type]
