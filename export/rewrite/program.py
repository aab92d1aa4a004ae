"""A network as layers over numbered features, free of any memory layout."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.export.rewrite.places import Ids, Order, Probe
from lfrt.graphs.graph import (
    Graph,
    Input,
)


@dataclass(eq=False)
class Layer:
    outputs: Ids
    module: str

    def reads(self) -> Ids:
        return np.zeros(0, np.int64)


@dataclass(eq=False)
class InputViews(Layer):
    """The views, (cameras, planes)."""


@dataclass(eq=False)
class Conv(Layer):
    """One convolution for each row of `inputs`, (rows, channels). `outputs` has the same rows."""

    inputs: Ids
    weight: NDArray[Any]
    bias: NDArray[Any]
    pads: tuple[int, ...] = (0, 0, 0, 0)
    dilations: tuple[int, ...] = (1, 1)
    groups: int = 1

    def reads(self) -> Ids:
        return self.inputs.ravel()

    @property
    def is_matrix(self) -> bool:
        return self.weight.shape[2:] == (1, 1) and self.groups == 1

    @property
    def cost(self) -> int:
        return len(self.inputs) * self.weight.size

    def as_one_matrix(self) -> tuple[Ids, NDArray[Any], NDArray[Any]]:
        """For a 1x1: the features that it reads, and the matrix and bias of all its rows."""
        features, columns = np.unique(self.inputs, return_inverse=True)
        matrix = np.zeros((*self.outputs.shape, len(features)))
        for row, used in zip(matrix, columns.reshape(self.inputs.shape), strict=True):
            np.add.at(row.T, used, self.weight[:, :, 0, 0].T)
        return features, matrix.reshape(-1, len(features)), np.tile(self.bias, len(self.inputs))


@dataclass(eq=False)
class Pointwise(Layer):
    """An operand is, for each output, a feature (integers) or a constant (floats)."""

    operator: str
    operands: list[NDArray[Any] | None]
    attributes: Mapping[str, Any]

    def features(self) -> list[Ids]:
        return [o for o in self.operands if o is not None and o.dtype.kind == "i"]

    def reads(self) -> Ids:
        return np.concatenate(self.features())


@dataclass(eq=False)
class Mean(Layer):
    """Each feature's mean over the frame."""

    inputs: Ids

    def reads(self) -> Ids:
        return self.inputs


@dataclass(eq=False)
class Adopted(Layer):
    """The features in the result of a node that stays as it was traced."""

    tensor: ir.Value
    order: Order
    needs: Ids

    def reads(self) -> Ids:
        return self.needs


@dataclass
class Program:
    traced: Graph
    probe: Probe
    layers: list[Layer] = field(default_factory=list)
    lifted: set[Input] = field(default_factory=set)  # the traced tensors that became features
    orders: dict[Input, Order] = field(default_factory=dict)  # of those that are wanted as traced
    as_traced: list[tuple[ir.Node, str]] = field(
        default_factory=list
    )  # nodes left as traced, and why
    pinned: list[Ids] = field(default_factory=list)  # features that something but a layer reads
    results: dict[Input, Ids] = field(default_factory=dict)  # outputs that are whole planes
    fired: Counter[str] = field(default_factory=Counter)
    framewide: set[int] = field(default_factory=set)  # features that are one value for the frame
    _next_feature: int = 1

    def new_features(self, *shape: int, framewide: bool = False) -> Ids:
        ids = self._next_feature + np.arange(np.prod(shape), dtype=np.int64)
        self._next_feature += len(ids)
        if framewide:
            self.framewide.update(ids.tolist())
        return ids.reshape(shape)

    def is_framewide(self, features: Ids) -> bool:
        return int(features.flat[0]) in self.framewide

    def table(self) -> Ids:
        """-1 for every feature, to be filled in."""
        return np.full(self._next_feature, -1)

    def makers(self) -> Ids:
        """For each feature, the index of the layer that makes it."""
        table = self.table()
        for index, layer in enumerate(self.layers):
            table[layer.outputs] = index
        return table

    def readers(self) -> dict[Layer, set[Layer | None]]:
        """For each layer, those that read it. None stands for the result or a node as traced."""
        makers = self.makers()
        found: dict[Layer, set[Layer | None]] = defaultdict(set)
        uses = [
            *((layer, layer.reads()) for layer in self.layers),
            *((None, p) for p in self.pinned),
        ]
        for reader, features in uses:
            for index in np.unique(makers[features]):
                found[self.layers[index]].add(reader)
        return found
