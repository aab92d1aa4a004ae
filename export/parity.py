"""A bundle's engine against its source, whole and in tiles."""

from collections.abc import Callable, Sequence

from export.cases import Case, generated_case, generated_views
from export.sources import Source
from runtime.bundle import Reference
from runtime.engine import Engine
from runtime.gates import Check
from runtime.manifest import Manifest

TILE = 24

Starter = Callable[[int | None], Engine]  # takes a tile's side


def whole_checks(start: Starter, cases: Sequence[Case]) -> list[Check]:
    with start(None) as engine:
        limit = engine.manifest.max_loss
        return [case.check(engine(case.reference.views), engine.precision, limit) for case in cases]


def tiled_check(start: Starter, source: Source, manifest: Manifest) -> Check:
    """On a frame that is large enough for its tiles to see different pixels."""
    margins = 2 * max(stage.reach or 0 for stage in manifest.stages) + 2 * manifest.stride
    size = (margins + TILE + 13, margins + TILE + 19)
    if source.fixed_size:  # the source cannot run at this size, so the whole frame stands in
        views = generated_views(source.geometry, size)
        with start(None) as engine:
            case = Case("generated", Reference(views, engine(views)))
    else:
        case = generated_case(source, size)
    with start(TILE) as engine:
        return case.check(
            engine(case.reference.views), engine.precision, manifest.max_loss, ", tiled"
        )
