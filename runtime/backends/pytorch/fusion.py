"""Patterns of an FP16 stage that the fused kernels can take. They are found on the graph alone."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lfrt.runtime.backends.pytorch import fused
from lfrt.runtime.backends.pytorch.interpreter import Graph, Step
from lfrt.runtime.bundle.manifest import SHARE


def fuse(graph: Graph, tuning: fused.Tuning) -> Graph:
    matcher = _Matcher(graph, tuning)
    replacements: dict[str, Step] = {}
    for step in reversed(graph.steps):  # from the end, so that each chain is met at its longest
        if step.outputs[0] not in matcher.absorbed and (
            found := matcher.chain(step) or matcher.pair(step)
        ):
            replacements[step.outputs[0]] = found
    pooled = {name for step in replacements.values() for name in step.outputs[1:]}
    needed, steps = set(graph.outputs), []
    for step in reversed(graph.steps):
        step = replacements.get(step.outputs[0], step)
        if needed.intersection(step.outputs) and step.outputs[0] not in pooled:
            needed.update(step.inputs)
            steps.append(step)
    return replace(graph, steps=steps[::-1], constants=matcher.constants)


class _Matcher:
    def __init__(self, graph: Graph, tuning: fused.Tuning) -> None:
        self.tuning, self.outputs, self.constants = tuning, graph.outputs, dict(graph.constants)
        self.absorbed: set[str] = set()
        self.makers = {step.outputs[0]: step for step in graph.steps}
        self.readers: dict[str, list[Step]] = defaultdict(list)
        for step in graph.steps:
            for name in step.inputs:
                self.readers[name].append(step)

    def inner(self, name: str, *operators: str, readers: int = 1) -> Step | None:
        """The step that makes a tensor, if nothing outside the pattern wants that tensor."""
        step = self.makers.get(name)
        private = len(self.readers[name]) == readers and name not in self.outputs
        return step if step and private and step.operator in operators else None

    def parameters(
        self, conv: Step | None, size: int, groups: int = 1
    ) -> tuple[Tensor, Tensor] | None:
        """Of a plain FP16 convolution that keeps the size and the number of channels."""
        if (
            conv is None
            or conv.operator != "Conv"
            or not self.constants.keys() >= {*conv.inputs[1:]}
        ):
            return None
        weight, attributes = self.constants[conv.inputs[1]], conv.attributes
        plain = (
            weight.dtype == torch.float16
            and weight.shape[1:] == (len(weight) / groups, size, size)
            and attributes.get("group", 1) == groups
            and attributes.get("pads", [0] * 4) == [size // 2] * 4
            and attributes.get("strides", [1, 1]) == attributes.get("dilations", [1, 1]) == [1, 1]
        )
        bias = self.constants[conv.inputs[2]] if len(conv.inputs) > 2 else torch.zeros(len(weight))
        return (weight, bias.float()) if plain else None

    def store(self, hint: str, *tensors: Tensor) -> list[str]:
        names = [f"{hint}.packed{index}" for index in range(len(tensors))]
        self.constants.update(zip(names, tensors, strict=True))
        return names

    def pair(self, last: Step) -> Step | None:
        """3x3, activation, 3x3, with the addition and the pooled sum that follow, if any do."""
        second, residual = last, ""
        if last.operator == "Add":
            for own, other in (last.inputs, last.inputs[::-1]):
                conv = self.inner(own, "Conv")
                if conv and self.parameters(conv, 3):
                    second, residual = conv, other
        activation = self.inner(second.inputs[0], "LeakyRelu", "Relu")
        first = activation and self.inner(activation.inputs[0], "Conv")
        one, two = self.parameters(first, 3), self.parameters(second, 3)
        if not (activation and first and one and two) or len(one[0]) > fused.MAX_CHANNELS:
            return None
        self.absorbed.update(step.outputs[0] for step in (first, activation, second))
        weights = fused.pack_blocks(torch.stack([one[0], two[0]]).permute(0, 3, 4, 1, 2))
        packed = self.store(
            last.outputs[0], weights, fused.pack_rows([one[1], two[1]], len(one[0]))
        )
        pooled = self.pooled_sum(last.outputs[0])
        inputs = [first.inputs[0], *packed, residual, SHARE if pooled else ""]
        function = partial(fused.conv_pair, slope=_slope(activation), tuning=self.tuning)
        return Step("ConvPair", inputs, [last.outputs[0], *pooled], {}, function)

    def pooled_sum(self, name: str) -> list[str]:
        """Only a stage's part of a mean multiplies by the share, and two sums always follow."""
        for cast in self.readers[name]:
            for product in self.readers[cast.outputs[0]] if cast.operator == "Cast" else []:
                if SHARE in product.inputs:
                    return list(
                        self.readers[self.readers[product.outputs[0]][0].outputs[0]][0].outputs
                    )
        return []

    def chain(self, last: Step) -> Step | None:
        """Products across four views in a row, each adding its own term to a sum for each view."""
        total = self.inner(last.inputs[0], "Add") if last.operator == "Reshape" else last
        terms: list[Step] = []
        seen = []
        while total and total.operator == "Add" and (term := self.inner(total.inputs[0], "Conv")):
            seen.append(total)
            terms.insert(0, term)
            total = self.inner(total.inputs[1], "Add", "Conv")
        if not (total and terms):
            return None
        source = ""
        layers: list[tuple[Tensor, ...]] = []
        for term in (terms := [total, *terms]):
            activation = self.inner(
                term.inputs[0], "LeakyRelu", "Relu", readers=1 + (term is not terms[-1])
            )
            product = activation and self.inner(activation.inputs[0], "Conv")
            own, fusion = self.parameters(product, 1), self.parameters(term, 1, fused.VIEWS)
            if not (activation and product and own and fusion):
                return None
            if layers and product.inputs[0] != terms[len(layers) - 1].inputs[0]:
                return None
            source = source or product.inputs[0]
            layers.append((*own, torch.tensor(_slope(activation)), *fusion))
        weights, biases, slopes, fusions, fusion_biases = map(
            torch.stack, zip(*layers, strict=True)
        )
        channels = fusions.shape[2]
        as_batch = last.operator == "Reshape"
        if channels > fused.MAX_CHANNELS or (as_batch and not self.regroups(last, fused.VIEWS)):
            return None
        self.absorbed.update(step.outputs[0] for step in seen)
        if (reshape := self.makers.get(source)) and self.regroups(reshape, 1):
            source = reshape.inputs[0]
        blocks = weights.view(len(layers), *(fused.VIEWS, channels) * 2).transpose(2, 3)
        packed = self.store(
            last.outputs[0],
            fused.pack_blocks(blocks),
            fused.pack_rows(list(biases), channels),
            slopes,
            fused.pack_blocks(fusions.view(-1, channels, channels)),
            fused.pack_rows([fusion_biases.sum(0)], channels),
        )

        def function(x: Tensor, *arguments: Tensor) -> Tensor:
            views = fused.view_chain(x, *arguments, channels=channels, tuning=self.tuning)
            return views if as_batch else views.reshape(1, -1, *views.shape[2:])

        return Step("ViewChain", [source, *packed], last.outputs, {}, function)

    def regroups(self, step: Step, rows: int) -> bool:
        """Whether it is a reshape that only deals the channels into this many rows."""
        shape = self.constants.get(step.inputs[-1]) if step.operator == "Reshape" else None
        return shape is not None and shape.tolist()[::2] == [rows, 0] and shape.tolist()[3:] == [0]


def _slope(activation: Step) -> float:
    return 0.0 if activation.operator == "Relu" else float(activation.attributes.get("alpha", 0.01))
