"""`lfrt verify`: a bundle's engine against PyTorch."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.evaluation.contenders import source_of
from lfrt.export.build_engine import Trust, Weights
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.bundle.gates import CHECK_COLUMNS, Check
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import choose_engine, reference_checks
from lfrt.settings import Backend, Device, Precision

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source

SIZES = ((37, 53), (64, 45))


def verify(
    model: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle or a shipped name.")],
    source: Annotated[
        str | None,
        typer.Option(
            help="As `lfrt build` names it. Default: the bundle's stored PyTorch results."
        ),
    ] = None,
    weights: Weights = None,
    backend: Backend = "auto",
    device: Device = None,
    precision: Precision = None,
    trust_checkpoint: Trust = False,
    as_json: options.Json = False,
) -> None:
    """Compare an engine with PyTorch on this machine. Exits with 1 on a miss.

    Example: lfrt verify bundle/ --source net.py:Net --weights net.pth
    """
    if weights and not source:
        raise Error("--weights goes with --source. Name the network that they belong to.")
    bundle = open_bundle(model)
    with choose_engine(bundle, backend, device, precision, checked=False) as engine:
        checks = reference_checks(engine, bundle)
    module = source_of(bundle, source, weights, trust_checkpoint) if source else None
    if module:
        checks += against_source(bundle, engine, module)
    missed = [check for check in checks if not check.passed]
    where = _locate(bundle, engine, module) if missed and module else ""
    if as_json:
        terminal.print_json(
            {**options.describe(engine), "passed": not missed, "checks": list(map(asdict, checks))}
        )
    else:
        terminal.out.print(str(engine))
        terminal.print_table(CHECK_COLUMNS, [check.row() for check in checks])
    if missed:
        raise Error(
            f"{len(missed)} of {len(checks)} checks missed. {where} Build the bundle again from "
            "its source, or use a higher precision."
        )


def _locate(bundle: Bundle, like: Engine, source: "Source") -> str:
    from lfrt.export.checks.divergence import first_divergence
    from lfrt.export.frontend.convert import convert

    gpu = re.match(r"cuda:(\d+)", like.device)
    return first_divergence(
        bundle, convert(source), like.backend, int(gpu[1]) if gpu else None, like.precision
    )


def against_source(bundle: Bundle, like: Engine, source: "Source") -> list[Check]:
    from lfrt.export.checks.cases import generated_case
    from lfrt.export.checks.parity import tiled_check, whole_checks

    def start(tile: int | None) -> Engine:
        device = like.device.split()[0]
        return choose_engine(bundle, like.backend, device, like.precision, tile=tile, checked=False)

    checks = whole_checks(start, [generated_case(source, size) for size in SIZES])
    if bundle.manifest.tileable:
        checks.append(tiled_check(start, source, bundle.manifest))
    return checks
