"""From a source to one rewritten graph that holds at every frame size."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error, brief
from lfrt.export.checks.cases import generated_case, generated_views
from lfrt.export.frontend.module_layout import dense_views, graph_inputs
from lfrt.export.frontend.pipeline import pipeline_stages, trace_pipeline
from lfrt.export.frontend.sources import Source
from lfrt.export.frontend.trace import OperationCounter, trace
from lfrt.export.graph import Graph, Values
from lfrt.export.rewrite import rewrite
from lfrt.export.staging.stages import Staged, split_into_stages
from lfrt.nets.lfttsr.network import LFTTSR
from lfrt.runtime.bundle.gates import TIED_FP32_DB
from lfrt.runtime.bundle.manifest import DENSE, KEPT, VIEWS, Geometry

# Primes, so that no side can be mistaken for a count of channels or views.
QUICK_SIZE, TRACED_SIZE, CHECKED_SIZE = (7, 11), (23, 29), (41, 31)
TRACED_VIEWS = 5
MULTIPLES = (1, 2, 4, 8, 16, 32)
MAX_FIXED_PIXELS = 64 * 64  # every tensor of the traced size is held at once


@dataclass(frozen=True)
class Converted:
    source: Source
    graph: Graph
    rewrites: Counter[str]

    @property
    def geometry(self) -> Geometry:
        return self.source.geometry

    @property
    def fp32_floor(self) -> float | None:
        """An arg-max may pick either of two near-ties, so such a graph is judged by PSNR."""
        return TIED_FP32_DB if any(n.operator == "ArgMax" for n in self.graph.nodes) else None

    def probe(self, height: int, width: int, wanted: int) -> Values:
        """Every tensor's shape, and the values of those that no pixel changes."""
        side = self.geometry.views_in
        views = np.random.default_rng(0).random((side, side, height, width), np.float32)
        return self.graph.outline(graph_inputs(views, self.geometry, wanted), [VIEWS])

    def staged(self) -> Staged:
        if isinstance(self.source.network, LFTTSR):
            return pipeline_stages(self.graph, self.source.network, self.probe)
        return split_into_stages(self.graph, self.geometry, self.probe)

    def run(self, views: NDArray[Any], graph: Graph | None = None) -> NDArray[Any]:
        planes = (graph or self.graph).run(graph_inputs(views, self.geometry))[DENSE]
        return dense_views(planes, self.geometry, views.shape[2:])


def convert(source: Source) -> Converted:
    if isinstance(source.network, LFTTSR):
        return Converted(source, *trace_pipeline(source.network))
    source = _with_working_sizes(source)
    if isinstance(source.network, Graph):
        return _from_onnx(source, source.network)
    case = generated_case(source, CHECKED_SIZE)
    # A trace at one small size is quickest, and takes per-pixel loops. The rewrites usually free
    # it of that size.
    fixed = [] if source.geometry.positional else [(QUICK_SIZE, False), (TRACED_SIZE, False)]
    for size, any_size in [*fixed, (TRACED_SIZE, True)]:
        inputs = _example(source, size)
        try:
            traced, lowered = trace(source.network, source.geometry, inputs, any_size=any_size)
        except Error:
            if size == QUICK_SIZE:
                continue
            raise
        prime_sides = not any_size and source.geometry.multiple == 1
        graph, fired = rewrite(traced, source.geometry, inputs, prime_sides=prime_sides)
        converted = Converted(source, graph, lowered + fired)
        try:
            check = case.compare(converted.run(case.reference.views), converted.fp32_floor)
            if check.passed:
                return converted
            fault = f"it differs by {check.error:.1e} of the range"
        except (Error, ValueError) as error:
            fault = f"it does not run ({brief(error.__cause__ or error, 160)})"
        # A symbolic trace of such a loop is very slow, and then holds at one size only.
        if size == TRACED_SIZE and not any_size and _loops_over_pixels(source):
            kept = sorted({r.removeprefix(KEPT).split(",")[0] for r in fired if r.startswith(KEPT)})
            raise Error(
                f"{source.name} loops over pixels in Python, and what it makes holds at one frame "
                f"size only (operators that no rule took: {', '.join(kept) or 'none'}). Write that "
                "loop with tensor operations, such as arange, reshape and permute."
            )
    raise Error(
        f"The trace of {source.name} does not hold at another frame size: {fault}. Look for "
        "randomness, state, or a size that the code turns into a plain number."
    )


def _loops_over_pixels(source: Source) -> bool:
    counts: list[int] = []
    for size in (TRACED_SIZE, CHECKED_SIZE):
        views = generated_views(source.geometry, size)
        with OperationCounter() as counter:
            source(views)
        counts.append(counter.count)
    return counts[1] - counts[0] >= int(min(np.subtract(CHECKED_SIZE, TRACED_SIZE)))


def _example(source: Source, size: tuple[int, int]) -> Values:
    return graph_inputs(generated_views(source.geometry, size), source.geometry, TRACED_VIEWS)


def _from_onnx(source: Source, graph: Graph) -> Converted:
    inputs = _example(source, source.fixed_size or TRACED_SIZE)
    converted = Converted(source, *rewrite(graph, source.geometry, inputs))
    kept = [rule for rule in converted.rewrites if rule.startswith(KEPT)]
    if source.fixed_size and kept:
        raise Error(
            f"{source.name} takes one size only, and has an operator {kept[0]}. "
            "Export it with dynamic sides."
        )
    return converted


def _with_working_sizes(source: Source) -> Source:
    """Find what sides the network takes: any, multiples of a number, or only its file's own."""
    candidates = [
        replace(source, geometry=replace(source.geometry, multiple=m), fixed_size=None)
        for m in MULTIPLES
    ]
    if source.fixed_size:
        candidates = [candidates[0], source]
    failures = []
    for candidate in candidates:
        if candidate.fixed_size and np.prod(candidate.fixed_size) > MAX_FIXED_PIXELS:
            raise Error(
                f"{source.name} takes one size only, over 64x64 a view. Export it with dynamic "
                "sides, or at a smaller size: the bundle then takes any."
            )
        try:
            for size in (TRACED_SIZE, CHECKED_SIZE):
                generated_case(candidate, size)
            return candidate
        except Error as error:
            failures.append(error)
    raise failures[-1 if source.fixed_size else 0]
