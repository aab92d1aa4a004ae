"""What a finished build prints."""

from typing import TYPE_CHECKING

from lfrt.core import terminal
from lfrt.runtime.bundle.gates import CHECK_COLUMNS

if TYPE_CHECKING:
    from lfrt.calibration.search import Calibration
    from lfrt.export.build import Built


def print_build(built: "Built") -> None:
    manifest = built.manifest
    terminal.out.print(f"{manifest.label}\n")
    terminal.print_table(("times", "rewrite"), [(n, rule) for rule, n in manifest.rewrites.items()])
    reach = " + ".join(
        "all" if stage.reach is None else str(stage.reach) for stage in manifest.stages
    )
    tiling = f"reach {reach} pixels" if manifest.tileable else "not tiled"
    terminal.out.print(
        f"\n{len(manifest.stages)} stage(s), {tiling}, "
        f"{manifest.flops() / 1e6:.2f} MFLOP for each pixel position\n"
    )
    if built.calibration:
        print_calibration(built.calibration)
    rows = [
        (precision, *check.row()) for precision, checks in built.checks.items() for check in checks
    ]
    terminal.print_table(("precision", *CHECK_COLUMNS), rows)
    for note in built.notes:
        terminal.out.print(note)


def print_calibration(found: "Calibration") -> None:
    rows = [
        (
            row.module or row.layer,
            f"{row.harm:.1%}",
            f"{row.saving:.1%}",
            "INT8" if row.int8 else "float",
        )
        for row in found.ranking
    ]
    terminal.print_table(("layer", "share of the harm", "share of the work", "runs in"), rows)
    terminal.out.print(
        f"\n{found.share:.0%} of the multiply-adds run in INT8, with ranges by {found.method} "
        f"and {found.fine_tuning_steps} steps of fine-tuning\n"
    )
