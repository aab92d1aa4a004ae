"""A trace run by PyTorch itself, on real tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx
from torch.utils import _pytree as pytree

from lfrt.export.frontend.tracing.sides import SYMBOLIC, Formula, Sides


class Replay:
    """It works out each node when it is first asked for."""

    def __init__(self, graph: fx.Graph, sides: Sides, inputs: Sequence[Tensor]) -> None:
        self._graph = graph
        self._symbols = sides.values_in([tensor.shape for tensor in inputs])
        self._values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))

    def value(self, arguments: object) -> Any:
        """Of a node, or of a node's arguments."""
        return pytree.tree_map(self._leaf, arguments)

    def _leaf(self, argument: object) -> Any:
        if isinstance(argument, fx.Node):
            pending = [] if argument in self._values else [argument]
            while pending:  # not by recursion, since a chain of nodes may be thousands long
                missing = [n for n in pending[-1].all_input_nodes if n not in self._values]
                if missing:
                    pending += missing
                else:
                    self._run(pending.pop())
            return self._values[argument]
        formula = Formula(argument.node.expr) if isinstance(argument, SYMBOLIC) else argument
        return formula.at(self._symbols) if isinstance(formula, Formula) else argument

    def _run(self, node: Any) -> None:
        if node not in self._values:
            args, kwargs = self.value((node.args, node.kwargs))
            # A copy, so that every later view of it is allowed whatever its order in memory.
            result = node.target(*args, **kwargs)
            self._values[node] = result.contiguous() if isinstance(result, Tensor) else result

    def results(self) -> list[Tensor]:
        """The trace's. Each tensor is let go after its last use."""
        last_reader = {used: node for node in self._graph.nodes for used in node.all_input_nodes}
        *nodes, output = self._graph.nodes
        for node in nodes:
            self._run(node)
            for used in node.all_input_nodes:
                if last_reader[used] is node:
                    del self._values[used]
        return list(self.value(output.args[0]))
