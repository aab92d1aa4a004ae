"""FP16 and BF16 stages, gated with every layer rounded."""

from dataclasses import replace
from functools import partial

from lfrt.export.checks.cases import Case, with_images
from lfrt.export.evaluation import Session
from lfrt.export.planes import graph_inputs
from lfrt.export.precision.half import narrowing
from lfrt.export.precision.variants import Variants
from lfrt.runtime.bundle.folder import Arrays

CORNER = 48  # of a frame, where every layer is looked at


def add_narrow_float(made: Variants, precision: str) -> None:
    converted, graph, description = made.converted, made.converted.graph, made.converted.description
    small, side = made.source.trial(CORNER // 2, CORNER)
    rows, columns = made.source.size or (side, side)
    pictures = {name for part in description.parts for name in part.outputs}
    outlines = [converted.outline(each, each, 2, only_shapes=True) for each in (small, 3 * side)]
    choice = narrowing(graph, outlines[0], outlines[1], precision, pictures)

    def corner(case: Case) -> Arrays:
        views = case.reference.views[:, :, :rows, :columns]
        return graph_inputs(with_images(views, description), description, 2)

    if precision == "fp16":
        choice, widened = choice.without_overflow(graph, map(corner, made.gate_cases))
        if widened:
            made.notes.append(f"FP16 would overflow, so these stay in FP32: {', '.join(widened)}.")
    made.rounded[precision] = choice.simulated(graph)
    simulated = partial(converted.run, session=Session(made.rounded[precision]))
    made.admit(precision, simulated, lambda case: choice.blame(graph, corner(case)))
    if precision == "fp16":
        tensors = {n: replace(t, half=n in choice.narrow) for n, t in made.staged.tensors.items()}
        made.staged = replace(made.staged, tensors=tensors)
        made.manifest = replace(made.manifest, tensors=tensors)
    # NumPy has no BF16 to hold features between stages.
    made.add_stages(precision, [choice.typed(g, precision == "bf16") for g in made.staged.graphs])
    made.whole[precision] = choice.typed(graph, wide_ends=True)
