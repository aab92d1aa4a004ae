"""FP32's gate, and whether tiles give the whole frame's result."""

from dataclasses import replace

from lfrt.core.errors import Error
from lfrt.core.precisions import FP32
from lfrt.export.checks.parity import realistic_cases, tiled_checks, untiled_checks
from lfrt.export.frontend.onnx_file import is_of_one_size
from lfrt.export.precision.variants import Variants


def check_fp32(variants: Variants) -> None:
    source = variants.source
    cases = list(variants.stored)
    runs_at_any_size = not (source.size or is_of_one_size(source.network))
    if runs_at_any_size:
        cases += realistic_cases(source, variants.manifest)
    with variants.trial(FP32) as starter:
        checks = variants.checks[FP32.name] = untiled_checks(starter, cases)
        if missed := next((check for check in checks if not check.passed), None):
            raise Error(
                f"The FP32 graph differs from {source.name} by {missed.error:.1e} of the range on "
                f"{missed.case}. Look for a layer that magnifies rounding, or build it with --size."
            )
        if source.size:
            return
        tiled = (
            list(tiled_checks(starter, source, variants.manifest))
            if variants.manifest.tileable
            else []
        )
    if tiled and all(check.passed for check in tiled):
        checks += tiled
        return
    untiled = replace(
        variants.manifest, stages=[replace(s, reach=None) for s in variants.manifest.stages]
    )
    variants.manifest = untiled.inexactly_tiled()
    with variants.trial(FP32) as starter:
        fidelity = next(tiled_checks(starter, source, variants.manifest)).fidelity_db
    obstacle = variants.staged.obstacle or "tiles gave another result than the whole frame"
    variants.manifest = replace(untiled, tiling_db=round(fidelity, 1), tiling_obstacle=obstacle)
    variants.notes.append(
        f"It runs on the whole frame, because {obstacle}. On a small frame, tiles came to "
        f"{fidelity:.1f} dB of that."
    )
