"""The instructions of one of Inductor's fused kernels, estimated from its operations.

Compiling each of a frame's kernels would take minutes. A slow test does that, and compares.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
from torch._inductor.loop_body import LoopBody, LoopBodyBlock
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

# What Triton makes of an operation, for one element. Any other is one instruction.
INSTRUCTIONS = {
    "constant": 0,
    "exp": 6,
    "load": 3,
    "log": 20,
    "maximum": 2,
    "minimum": 2,
    "reduction": 20,
    "sigmoid": 12,
    "sqrt": 4,
    "store": 3,
    "truediv": 4,
}
DIVISION_INSTRUCTIONS = 3  # of an index, by a constant


def estimated_instructions(parts: Sequence[Any]) -> int:
    """Of all the threads together. `parts` are the scheduler's nodes that were fused."""
    counter = _DistinctOperations()
    total = 0
    for part in parts:
        before = counter.instructions
        counter.visit(part._body)
        elements = math.prod(int(side) for sides in part.get_ranges() for side in sides)
        total += elements * (counter.instructions - before)
    return total


class _DistinctOperations:
    """Inductor repeats a value at each use, and Triton then computes it once."""

    def __init__(self) -> None:
        self.instructions = 0
        self._numbers: dict[Hashable, int] = {}

    def _number(self, key: Hashable, instructions: int) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            self.instructions += instructions
        return self._numbers[key]

    def visit(self, body: LoopBody) -> None:
        for variable in list(body.var_ranges)[1:]:
            self._number(variable, DIVISION_INSTRUCTIONS)
        self._block(body, body.root_block, {})

    def _block(self, body: LoopBody, block: LoopBodyBlock, indirect: dict[str, int]) -> Hashable:
        values: dict[Node, Hashable] = {}
        result: Hashable = None
        for node in block.graph.nodes:
            name = str(node.target)
            arguments = tuple(values[a] if isinstance(a, Node) else str(a) for a in node.args)
            if name == "get_index":
                result = self._index(body.indexing_exprs[node.args[0]], indirect)
            elif name.startswith("set_indirect"):
                indirect[name.removeprefix("set_")] = self._number(("index", arguments), 0)
            elif name in body.subblocks:
                inner = self._block(body, body.subblocks[name], indirect)
                result = self._number(("masked", arguments, inner), 1)
            elif node.op == "call_method":
                result = self._number((name, arguments[1:]), INSTRUCTIONS.get(name, 1))
            else:
                result = (name, arguments)
            values[node] = result
        return result

    def _index(self, index: sympy.Expr, indirect: dict[str, int]) -> Hashable:
        read = {
            s: sympy.Symbol(f"value{indirect[s.name]}")
            for s in index.free_symbols
            if s.name in indirect
        }
        index = index.xreplace(read)
        for division in index.atoms(FloorDiv, ModularIndexing):
            self._number(division, DIVISION_INSTRUCTIONS)
        variable_part = index.as_coeff_Add()[1]  # a constant offset costs nothing
        self._number(variable_part, len(sympy.Add.make_args(variable_part)))
        return str(index)
