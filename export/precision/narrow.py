"""FP16 and BF16 stages, gated with every layer rounded."""

from dataclasses import replace
from functools import partial

from lfrt.core.aliases import Arrays
from lfrt.core.precisions import Precision
from lfrt.export.checks.cases import Case, with_images
from lfrt.export.planes import graph_inputs
from lfrt.export.precision.half import narrowing
from lfrt.export.precision.variants import Variants
from lfrt.graphs.evaluation import Session

CORNER = 48  # of a frame, where every layer is looked at


def add_narrow_float(variants: Variants, precision: Precision) -> None:
    converted = variants.converted
    graph = variants.converted.graph
    description = variants.converted.description
    small, side = variants.source.trial(CORNER // 2, CORNER)
    rows, columns = variants.source.size or (side, side)
    pictures = {name for part in description.parts for name in part.outputs}
    inferred = [
        converted.infer_shapes(length, length, 2, only_shapes=True) for length in (small, 3 * side)
    ]
    choice = narrowing(graph, inferred[0], inferred[1], precision, pictures)

    def corner(case: Case) -> Arrays:
        views = case.reference.views[:, :, :rows, :columns]
        return graph_inputs(with_images(views, description), description, 2)

    if precision.can_overflow:
        choice, widened = choice.without_overflow(graph, map(corner, variants.gate_cases))
        if widened:
            layers = ", ".join(widened)
            name = precision.name.upper()
            variants.notes.append(f"{name} would overflow, so these stay in FP32: {layers}.")
    variants.rounded[precision] = choice.simulated(graph)
    simulated = partial(converted.run, session=Session(variants.rounded[precision]))
    variants.admit(precision, simulated, lambda case: choice.blame(graph, corner(case)))
    if precision.is_narrow_between_stages:
        tensors = {
            n: replace(t, half=n in choice.narrow) for n, t in variants.staged.tensors.items()
        }
        variants.staged = replace(variants.staged, tensors=tensors)
        variants.manifest = replace(variants.manifest, tensors=tensors)
    wide_ends = not precision.is_narrow_between_stages
    variants.add_stages(precision, [choice.typed(g, wide_ends) for g in variants.staged.graphs])
    variants.unsplit[precision] = choice.typed(graph, wide_ends=True)
