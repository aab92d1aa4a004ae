"""`lfrt verify`: a bundle's engine against PyTorch."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from lfrt.commands import options
from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.core.precisions import PRECISIONS
from lfrt.evaluation.contenders import own_source, source_of
from lfrt.runtime.bundle.folder import Bundle, open_bundle
from lfrt.runtime.bundle.gates import CHECK_COLUMNS
from lfrt.runtime.choosing import choose_engine
from lfrt.runtime.engine import Engine
from lfrt.runtime.starting import reference_checks

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source


def verify(
    model: Annotated[str, typer.Argument(metavar="BUNDLE", help="A bundle or a shipped name.")],
    source: Annotated[
        str | None,
        typer.Option(
            help="As `lfrt build` names it. Default: the bundle's stored PyTorch results."
        ),
    ] = None,
    weights: options.Weights = None,
    check: options.Check = None,
    backend: options.Backend = "auto",
    device: options.Device = None,
    precision: options.Precision = None,
    trust_checkpoint: options.Trust = False,
    as_json: options.Json = False,
) -> None:
    """Compare an engine with PyTorch on this machine. Exits with 1 on a miss.

    Example: lfrt verify bundle/ --source net.py:Net --weights net.pth
    """
    if weights and not source:
        raise Error("--weights goes with --source. Name the network that they belong to.")
    bundle = open_bundle(model)
    if check and not (source := source or own_source(bundle)):
        raise Error("--check runs the module on your frames. Name it with --source.")
    with choose_engine(bundle, backend, device, precision, checked=False) as engine:
        checks = reference_checks(engine, bundle)
    module = source_of(bundle, source, weights, trust_checkpoint) if source else None
    if module:
        from lfrt.evaluation.parity import against_source

        checks += against_source(bundle, engine, module, check or ())
    missed = [each for each in checks if not each.passed]
    where = _locate(bundle, engine, module) if missed and module else ""
    if as_json:
        terminal.print_json(
            {**options.describe(engine), "passed": not missed, "checks": list(map(asdict, checks))}
        )
    else:
        terminal.out.print(str(engine))
        terminal.print_table(CHECK_COLUMNS, [each.row() for each in checks])
    if missed:
        raise Error(
            f"{len(missed)} of {len(checks)} checks missed. {where} Build the bundle again from "
            "its source, or use a higher precision."
        )


def _locate(bundle: Bundle, like: Engine, source: "Source") -> str:
    from lfrt.export.checks.divergence import first_divergence
    from lfrt.export.frontend.convert import convert

    gpu = None if like.device == "cpu" else int(like.device.removeprefix("cuda:"))
    converted = convert(source, [source.size] if source.size else ())[0]
    return first_divergence(
        bundle, converted, like.backend.split("+")[0], gpu, PRECISIONS[like.precision]
    )
