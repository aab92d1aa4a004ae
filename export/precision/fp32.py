"""FP32's gate, and whether tiles give the whole frame's result."""

from dataclasses import replace

from lfrt.core.errors import Error
from lfrt.export.checks.parity import realistic_cases, tiled_checks, whole_checks
from lfrt.export.frontend.onnx_file import is_of_one_size
from lfrt.export.precision.variants import Variants


def check_fp32(made: Variants) -> None:
    source, cases = made.source, list(made.stored)
    runs_at_any_size = not (source.size or is_of_one_size(source.network))
    if runs_at_any_size:
        cases += realistic_cases(source, made.manifest)
    with made.trial("fp32") as starter:
        checks = made.checks["fp32"] = whole_checks(starter, cases)
        if missed := next((check for check in checks if not check.passed), None):
            raise Error(
                f"The FP32 graph differs from {source.name} by {missed.error:.1e} of the range on "
                f"{missed.case}. Look for a layer that magnifies rounding, or build it with --size."
            )
        if source.size:
            return
        tiled = list(tiled_checks(starter, source, made.manifest)) if made.manifest.tileable else []
    if tiled and all(check.passed for check in tiled):
        checks += tiled
        return
    whole = replace(made.manifest, stages=[replace(s, reach=None) for s in made.manifest.stages])
    made.manifest = whole.inexactly_tiled()
    with made.trial("fp32") as starter:
        fidelity = next(tiled_checks(starter, source, made.manifest)).fidelity_db
    obstacle = made.staged.obstacle or "tiles gave another result than the whole frame"
    made.manifest = replace(whole, tiling_db=round(fidelity, 1), tiling_obstacle=obstacle)
    made.notes.append(
        f"It runs on the whole frame, because {obstacle}. On a small frame, tiles came to "
        f"{fidelity:.1f} dB of that."
    )
