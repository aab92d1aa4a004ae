"""Where each feature lies in the emitted graph, and how to get any arrangement of features."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.export.rewrite.places import Ids, Order, interleaving
from lfrt.export.rewrite.program import Program
from lfrt.graphs.graph import (
    Builder,
)


class StoredTensor(NamedTuple):
    """An ONNX tensor (rows, channels, H, W), and the feature in each row and channel."""

    value: ir.Value
    features: Ids


class Store:
    def __init__(self, program: Program, graph: Builder) -> None:
        self.graph = graph
        self.tensors: list[StoredTensor] = []
        self.holder = program.table()  # each feature's index in `tensors`
        self.offset = program.table()  # and its flat place there
        self._fetched: dict[tuple[Any, ...], ir.Value] = {}
        self._sides: tuple[ir.Value, ir.Value] | None = None

    def put(self, value: ir.Value, features: Ids) -> None:
        self.holder[features] = len(self.tensors)
        self.offset[features.ravel()] = range(features.size)
        self.tensors.append(StoredTensor(value, features))

    def home(self, features: Ids) -> StoredTensor:
        """The tensor that holds the first of them."""
        return self.tensors[int(self.holder[features.flat[0]])]

    def in_memory_order(self, features: Ids) -> NDArray[np.intp]:
        return np.lexsort((self.offset[features], self.holder[features]))

    def runs(self, features: Ids) -> list[slice]:
        """Stretches of columns that each come from the same tensors."""
        holders = self.holder[features]
        changes = np.flatnonzero((holders[:, 1:] != holders[:, :-1]).any(0)) + 1
        return [slice(*ends) for ends in itertools.pairwise([0, *changes, features.shape[1]])]

    def fetch(self, features: Ids) -> ir.Value:
        """A tensor with exactly these rows and channels."""
        key = (features.shape, features.tobytes())
        if key not in self._fetched:
            self._fetched[key] = self._assemble(features)
        return self._fetched[key]

    def _assemble(self, features: Ids) -> ir.Value:
        graph = self.graph
        home = self.home(features)
        if np.array_equal(home.features.ravel(), features.ravel()):
            return (
                home.value
                if home.features.shape == features.shape
                else self.reshaped(home.value, features)
            )
        holders = [self.tensors[index] for index in np.unique(self.holder[features])]
        runs = self.runs(features)
        if 1 < len(runs) <= 2 * len(holders):
            return graph.add("Concat", *(self.fetch(features[:, run]) for run in runs), axis=1)
        flat = [self.fetch(holder.features.reshape(1, -1)) for holder in holders]
        joined = graph.add("Concat", *flat, axis=1) if len(flat) > 1 else flat[0]
        starts = np.cumsum([0, *(holder.features.size for holder in holders)])
        wanted = features.ravel()
        indices = (
            starts[np.unique(self.holder[wanted], return_inverse=True)[1]] + self.offset[wanted]
        )
        if not np.array_equal(indices, range(starts[-1])):
            joined = graph.add("Gather", joined, graph.constant(indices), axis=1)
        return joined if len(features) == 1 else self.reshaped(joined, features)

    def reshaped(self, value: ir.Value, features: Ids) -> ir.Value:
        return self.graph.add("Reshape", value, self.graph.constant([*features.shape, 0, 0]))

    def shape(self, *axes: tuple[int, bool, bool] | int) -> ir.Value:
        """A shape whose axes are numbers, or (factor, times H, times W)."""
        graph = self.graph
        if self._sides is None:
            self._sides = (
                graph.add("Shape", graph.graph.inputs[0], start=2, end=3),
                graph.add("Shape", graph.graph.inputs[0], start=3),
            )
        lengths = []
        for factor, *varies in (
            (axis, False, False) if isinstance(axis, int) else axis for axis in axes
        ):
            length = graph.constant([factor])
            for side in itertools.compress(self._sides, varies):
                length = graph.add("Mul", length, side)
            lengths.append(length)
        return graph.add("Concat", *lengths, axis=0)

    def to_layout(self, order: Order) -> ir.Value:
        """Lay features out as a traced tensor had them."""
        graph = self.graph
        sizes = order.features.shape
        planes = self.fetch(order.features.reshape(1, -1))
        split = graph.add("Reshape", planes, self.shape(*sizes, ROWS, COLUMNS))
        interleaved = graph.add("Transpose", split, perm=interleaving(order.rows_first))
        return graph.add("Reshape", interleaved, self.shape(*order.axes))

    def from_layout(self, value: ir.Value, order: Order) -> ir.Value:
        """A traced tensor's features, as (1, features, H, W)."""
        graph = self.graph
        axes = (*order.features.shape, ROWS, COLUMNS)
        permutation = interleaving(order.rows_first)
        interleaved = graph.add("Reshape", value, self.shape(*(axes[axis] for axis in permutation)))
        split = graph.add("Transpose", interleaved, perm=np.argsort(permutation).tolist())
        return graph.add("Reshape", split, self.shape(1, order.features.size, ROWS, COLUMNS))


ROWS = (1, True, False)
COLUMNS = (1, False, True)
