"""A bundle against a module, on frames that its build did not see."""

from collections.abc import Sequence
from pathlib import Path

from lfrt.export.checks.cases import generated_case
from lfrt.export.checks.parity import file_checks, tiled_checks, untiled_checks
from lfrt.export.frontend.sources import Source
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.bundle.gates import Check
from lfrt.runtime.choosing import choose_engine
from lfrt.runtime.engine import Engine

SIZES = ((37, 53), (64, 48), (40, 40))


def against_source(
    bundle: Bundle, like: Engine, source: Source, paths: Sequence[Path] = ()
) -> list[Check]:
    """With the back end, device and precision of `like`: whole, in tiles, and on each of
    `paths`."""
    manifests = [graph.manifest for graph in bundle.graphs()]

    def start(tile: int | None) -> Engine:
        return choose_engine(
            bundle, like.backend, like.device, like.precision, tile=tile, checked=False
        )

    tried = [source.trial(*size) for size in SIZES]
    sizes = [m.size for m in manifests if m.size] + [
        s for s in tried if any(m.takes(*s) and not m.size for m in manifests)
    ]
    sizes = sizes if bundle.manifest.size or not source.size else [source.size]
    checks = untiled_checks(
        start, [generated_case(source, (h, w), exact=True) for h, w in sizes], None
    )
    if bundle.manifest.tileable and not source.size:
        checks += tiled_checks(start, source, bundle.manifest, None)
    return checks + file_checks(start, source, paths) if paths else checks
