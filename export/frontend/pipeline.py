"""The three networks of spatial super-resolution as one graph, and that graph's four stages.

Between the networks, a large picture is packed on the small views' grid, like every result.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.export.frontend.trace import trace_lowered
from lfrt.export.graph import Graph
from lfrt.export.staging.stages import (
    Prober,
    Staged,
    costs,
    pair_values,
    planar_tensors,
    shared_and_own,
)
from lfrt.nets.lfttsr.blending import VIEWS as VIEW_COUNT
from lfrt.nets.lfttsr.network import LFTTSR
from lfrt.nets.lfttsr.resizing import SCALE
from lfrt.runtime.bundle.manifest import DENSE, DRAFTS, REFERENCE, VIEWS, Stage

VIEW, DRAFT = "view", "draft"
TRACED_SIZE, TRACED_VIEWS = (9, 11), 3
PROBED_SIZES = ((4, 8), (8, 12))  # multiples of the search's chunks, which then need no padding


class _Part(nn.Module):
    def __init__(self, network: LFTTSR, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.function = network, function

    def forward(self, given: Tensor, reference: Tensor | None = None) -> Tensor:
        arguments = [given] if reference is None else [given, _large(reference)]
        return functional.pixel_unshuffle(self.function(*arguments), SCALE)


def _large(packed: Tensor) -> Tensor:
    return functional.pixel_shuffle(packed, SCALE)


def trace_pipeline(network: LFTTSR) -> tuple[Graph, Counter[str]]:
    planes, noise = network.config.planes, torch.Generator().manual_seed(0)
    shapes = {
        VIEWS: (VIEW_COUNT, planes),
        VIEW: (TRACED_VIEWS, planes),
        REFERENCE: (1, planes * SCALE**2),
        DRAFTS: (VIEW_COUNT, planes * SCALE**2),
    }
    whole, fired = Graph(inputs=[VIEWS], outputs=[DENSE]), Counter[str]()

    def add(function: Callable[..., Tensor], inputs: list[str], output: str) -> None:
        examples = [torch.rand(*shapes[name], *TRACED_SIZE, generator=noise) for name in inputs]
        varying = [(0, 2, 3) if name == VIEW else (2, 3) for name in inputs]
        graph, rules = trace_lowered(_Part(network, function).eval(), examples, varying)
        made = [*graph.constants, *(name for node in graph.nodes for name in node.outputs if name)]
        names = {name: f"{output}{name.removeprefix('traced')}" for name in made}
        names |= dict(zip([*graph.inputs, *graph.outputs], [*inputs, output], strict=True))
        whole.nodes += [node.renamed(names) for node in graph.nodes]
        whole.constants |= {names[name]: value for name, value in graph.constants.items()}
        fired.update(rules)

    add(network.reference, [VIEWS], REFERENCE)
    whole.add("Identity", VIEWS, into=VIEW)
    add(network.draft, [VIEW, REFERENCE], DRAFT)
    for index, node in enumerate(whole.nodes):  # or all that uses the sides would count as a view's
        if node.operator == "Shape" and node.inputs == [VIEW] and node.attributes["start"] >= 2:
            whole.nodes[index] = replace(node, inputs=[REFERENCE])
    whole.add("Identity", DRAFT, into=DRAFTS)
    add(lambda drafts: network.refined(_large(drafts)), [DRAFTS], DENSE)
    return whole, fired


def pipeline_stages(graph: Graph, network: LFTTSR, probe: Prober) -> Staged:
    """AHQRG, what TTSR makes of the reference, the rest of TTSR for each view, and LFREFINE."""
    few, many = (probe(*size, 1) for size in PROBED_SIZES)
    tensors = {n: t for n, t in planar_tensors(graph, few, many).items() if t.reduction == 1}
    ttsr = graph.part([DRAFT], [VIEW, REFERENCE])
    parts = [
        graph.part([REFERENCE]),
        *shared_and_own(ttsr, set(tensors), VIEW),
        graph.part([DENSE], [DRAFTS]),
    ]
    stages = []
    for part, reach in zip(parts, network.reaches, strict=True):
        each = {VIEW: VIEWS, DRAFT: DRAFTS} if VIEW in part.inputs else {}
        views = VIEW_COUNT if each else 1
        pairs = pair_values(part, few, many) / views
        stages.append(
            Stage(part.inputs, part.outputs, reach, *costs(part, many, views), pairs, each)
        )
    tensors |= {name: replace(tensors[name], batch=None) for name in (VIEW, DRAFT)}
    used = dict.fromkeys(name for part in parts for name in (*part.inputs, *part.outputs))
    return Staged(parts, stages, {name: tensors[name] for name in used}, 1)
