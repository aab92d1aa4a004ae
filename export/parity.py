"""A bundle's engine against its source, whole and in tiles."""

from collections.abc import Callable, Sequence

from export.cases import Case, generated_case, generated_views
from export.sources import Source
from runtime.bundle import Reference
from runtime.engine import Engine
from runtime.gates import Check
from runtime.manifest import Manifest

TILE = 24
OTHER_FRAMES_DB = 3  # the floors were measured on the stored references

Starter = Callable[[int | None], Engine]  # takes a tile's side


def whole_checks(start: Starter, cases: Sequence[Case]) -> list[Check]:
    with start(None) as engine:
        return [case.compare(engine(case.reference.views), _floor(engine)) for case in cases]


def _floor(engine: Engine) -> float | None:
    floor = engine.manifest.floors.get(engine.precision)
    return None if floor is None else floor - OTHER_FRAMES_DB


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
        return case.compare(engine(case.reference.views), _floor(engine), ", tiled")
