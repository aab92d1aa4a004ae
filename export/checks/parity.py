"""A bundle's engine against its source: whole, in tiles, and on the user's own frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lfrt.core.colour import to_unit
from lfrt.core.errors import Error
from lfrt.core.io.files import open_views, scenes_in
from lfrt.core.ordering import read_cameras
from lfrt.core.precisions import FP32
from lfrt.export.checks.cases import Case, as_planes, case_of, generated_case
from lfrt.export.frontend.onnx_file import is_of_one_size
from lfrt.export.frontend.sources import Source
from lfrt.runtime.bundle.gates import Check
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.engine import Engine

TILE = 24
OTHER_FRAMES_DB = 3  # the floors were measured on the stored references
REALISTIC_SIZE = (192, 256)
AFFORDABLE_FLOPS = 4e10  # for one frame of a check
AFFORDABLE_VALUES = 2e8  # alive at once

Starter = Callable[[int | None], Engine]  # takes a tile's side


def untiled_checks(start: Starter, cases: Sequence[Case], graph: int | None = 0) -> list[Check]:
    with start(None) as engine:
        return [
            case.compare(engine.raw(case.reference.inputs, graph), _floor(engine)) for case in cases
        ]


def _floor(engine: Engine) -> float | None:
    floor = engine.manifest.floors.get(engine.precision)
    return floor if floor is None or engine.precision == FP32.name else floor - OTHER_FRAMES_DB


def _affordable(manifest: Manifest, rows: int, columns: int) -> bool:
    peak = max(stage.peak_values(rows, columns) for stage in manifest.stages)
    return rows * columns * manifest.flops() <= AFFORDABLE_FLOPS and peak <= AFFORDABLE_VALUES


def realistic_cases(source: Source, manifest: Manifest) -> list[Case]:
    """One frame of a realistic size or, for a costly network, a long strip along each axis."""
    rows, columns = REALISTIC_SIZE
    while not _affordable(manifest, rows, columns) and rows > 16:
        rows //= 2
    while not _affordable(manifest, rows, columns) and columns > 32:
        columns //= 2
    sizes = [(rows, columns)] if 2 * rows > columns else [(rows, columns), (columns, rows)]
    step = source.granularity
    return [
        generated_case(source, (-(-h // step) * step, -(-w // step) * step), exact=True)
        for h, w in sizes
    ]


def tiled_checks(
    start: Starter, source: Source, manifest: Manifest, graph: int | None = 0
) -> Iterator[Check]:
    """On frames with odd and even sides, large enough for their tiles to see different pixels."""
    margins = 2 * max(stage.reach or 0 for stage in manifest.stages) + 2 * manifest.stride
    [tile] = source.trial(TILE)
    step = source.granularity
    for more in ((13, 18), (18, 13)):
        rows, columns = (-(-(margins + tile + n) // step) * step for n in more)
        if not _affordable(manifest, rows, columns):
            narrow = max(8, step, manifest.stride)
            rows, columns = (narrow, columns) if more[0] < more[1] else (rows, narrow)
        if graph is None and not manifest.takes(rows, columns):
            continue
        case = generated_case(source, (rows, columns), exact=True)
        with start(tile) as engine:
            yield case.compare(engine.raw(case.reference.inputs, graph), _floor(engine), ", tiled")


def file_checks(start: Starter, source: Source, paths: Sequence[Path]) -> list[Check]:
    """Each scene at its full size."""
    description = source.description
    checks = []
    if is_of_one_size(source.network):
        raise Error(f"{source.name} takes one size only, so --check cannot run it on your frames.")
    for path in (scene for named_path in paths for scene in scenes_in(named_path)):
        cameras = read_cameras(open_views(path), description.grid)
        views = as_planes(cameras, description) if cameras.ndim == 5 else to_unit(cameras)
        checks += untiled_checks(
            start, [case_of(replace(source, branch=None), path.name, views)], None
        )
    return checks
