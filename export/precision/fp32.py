"""FP32's gate, and whether tiles give the whole frame's result."""

from dataclasses import replace

from lfrt.core.errors import Error
from lfrt.export.checks.parity import realistic_cases, tiled_checks, whole_checks
from lfrt.export.frontend.sources import OnnxFile
from lfrt.export.precision.variants import Variants


def check_fp32(made: Variants) -> None:
    source, cases = made.source, list(made.stored)
    runs_at_any_size = not (
        source.size or (isinstance(source.network, OnnxFile) and all(source.network.shape[-2:]))
    )
    if runs_at_any_size:
        cases += realistic_cases(source, made.manifest)
    with made.trial("fp32") as starter:
        checks = made.checks["fp32"] = whole_checks(starter, cases)
        if missed := next((check for check in checks if not check.passed), None):
            raise Error(
                f"The FP32 graph differs from {source.name} by {missed.error:.1e} of the range on "
                f"{missed.case}. Look for randomness or a layer that magnifies rounding, or build "
                "it with --size."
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
    made.manifest = replace(whole, tiling_db=round(fidelity, 1))
    made.notes.append(
        "lfrt cannot show that tiles give this network's exact result, so it runs on the whole "
        f"frame. Small tiles came to {fidelity:.1f} dB of that."
    )
