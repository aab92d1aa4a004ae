"""A bundle's engine against its source, whole and in tiles."""

from collections.abc import Callable, Sequence

from lfrt.export.checks.cases import Case, case_of, generated_views
from lfrt.export.frontend.sources import Source
from lfrt.runtime.bundle.folder import Reference
from lfrt.runtime.bundle.gates import Check
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.engine import Engine

TILE = 24
OTHER_FRAMES_DB = 3  # the floors were measured on the stored references

Starter = Callable[[int | None], Engine]  # takes a tile's side


def whole_checks(start: Starter, cases: Sequence[Case]) -> list[Check]:
    with start(None) as engine:
        return [case.compare(engine(case.reference.views), _floor(engine)) for case in cases]


def _floor(engine: Engine) -> float | None:
    floor = engine.manifest.floors.get(engine.precision)
    return floor if floor is None or engine.precision == "fp32" else floor - OTHER_FRAMES_DB


def tiled_check(start: Starter, source: Source, manifest: Manifest) -> Check:
    """On a frame that is large enough for its tiles to see different pixels."""
    margins = 2 * max(stage.reach or 0 for stage in manifest.stages) + 2 * manifest.stride
    tile, *spare = source.trial(TILE, 13, 19)
    rows, columns = (margins + tile + more for more in spare)
    # A strip is enough for a pipeline, whose layers are the same along both axes.
    views = generated_views(source.geometry, (rows if tile == TILE else tile, columns))
    if source.fixed_size:  # the source cannot run at this size, so the whole frame stands in
        with start(None) as engine:
            case = Case("generated", Reference(views, engine(views)))
    else:
        case = case_of(source, "generated", views)
    with start(tile) as engine:
        return case.compare(engine(case.reference.views), _floor(engine), ", tiled")
