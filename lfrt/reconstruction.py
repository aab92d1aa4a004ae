"""An engine on views that came from a file, where a bad match may be refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.capture import Capture
from lfrt.core import terminal, tone
from lfrt.core.errors import Error
from lfrt.core.fitting import Geometry, can_be_fitted
from lfrt.core.orientation import Position
from lfrt.core.paper_tiling import run_paper_tiles
from lfrt.core.rig import Rig
from lfrt.runtime.engine import Engine
from lfrt.settings import ViewOptions

CONFIDENT_MISMATCH = 0.4
NOTICEABLE_TONE = 0.02
MISMATCH = "match at no disparity that the model covers, which makes ghosts"
MISMATCH_REMEDY = (
    "Check that they are of one moment and in row-major order, and shrink them if the parallax "
    "is large."
)
UNCALIBRATED = "is noisier or brighter than what INT8 was calibrated for, so it may lose more"
UNCALIBRATED_REMEDY = "Use --precision fp32, or build with --calibration on such frames."
UNEVEN_TONE = "differ in brightness, gamma or shading, which the new views blend unevenly"


class Asked(NamedTuple):
    """Of an engine, beside the cameras."""

    select: list[Position] | None = None
    grid: ViewOptions = ViewOptions()
    tiling: str = "exact"
    images: Mapping[str, Any] | None = None
    with_maps: bool = False


class Result(NamedTuple):
    views: NDArray[Any]
    unmatched: float | None  # the share of the frame, for a model that watches it
    has_uneven_tone: bool = False  # that is left in the views, and does not count as unmatched
    is_uncalibrated: bool = False  # it ran in INT8, and is noisier or brighter than that expects
    maps: NDArray[Any] | None = None  # of disparity, if they were asked for


def reconstruct(engine: Engine, cameras: NDArray[Any], asked: Asked) -> Result:
    """Selected views form one row."""
    shares = []
    grid = asked.grid

    def network(views: NDArray[Any]) -> Any:
        made = engine(
            views,
            select=asked.select,
            views=grid.sides(),
            span=grid.span,
            disparity=asked.with_maps,
            images=asked.images,
        )
        shares.append(engine.stats.unmatched)
        return made

    if asked.tiling == "paper":
        if asked.images:
            raise Error("The paper's tiling takes views only. Leave --tiling out.")
        made = run_paper_tiles(network, cameras, engine.manifest.description.scale)
    else:
        made = network(cameras)
    views, maps = made if asked.with_maps else (made, None)
    if asked.select:
        views = views[None]
        maps = None if maps is None else maps[None]
    known = [share for share in shares if share is not None]
    return Result(views, float(np.mean(known)) if known else None, maps=maps)


def views_of(engine: Engine, cameras: NDArray[Any], capture: Capture, asked: Asked) -> Result:
    """The cameras, the positions and the result are all as stored."""
    if asked.tiling == "paper" and capture.rig:  # a rig is for whole frames
        cameras = capture.rig.apply(cameras, bits=capture.encoding.bits)
        capture = replace(capture, rig=None)
    capture.set_on(engine)
    result = reconstruct(engine, cameras, asked)._replace(is_uncalibrated=_is_uncalibrated(engine))
    if not is_mismatched(engine, result.unmatched) or not can_be_fitted(cameras.shape):
        return result
    # The model's measure takes a difference of tone for parallax, so it is taken again without.
    difference = tone.measure([cameras], capture.encoding)
    given = capture.rig.tone if capture.rig else difference.tone
    if difference.size < NOTICEABLE_TONE and all(map(np.array_equal, given, difference.tone)):
        return result
    rig = capture.rig or Rig.of(cameras, capture.encoding, Geometry(), difference)
    engine.rig = rig.with_tone(difference.tone)
    engine(cameras, select=[(0, 1)])
    if is_mismatched(engine, engine.stats.unmatched):
        return result._replace(unmatched=engine.stats.unmatched)
    return result._replace(unmatched=engine.stats.unmatched, has_uneven_tone=True)


def _is_uncalibrated(engine: Engine) -> bool:
    watched = engine.stats.watched
    watches = engine.manifest.description.watches
    return any(each.precision and watched.get(each.name, 0) > each.limit for each in watches)


def is_mismatched(engine: Engine, unmatched: float | None) -> bool:
    limits = {watch.name: watch.limit for watch in engine.manifest.description.watches}
    return unmatched is not None and unmatched > limits["unmatched"]


def check_match(source: object, engine: Engine, result: Result, force: bool) -> list[str]:
    """Refuses a confident mismatch, and returns what else the user should know."""
    notes = [f"{source} {UNCALIBRATED}. {UNCALIBRATED_REMEDY}"] if result.is_uncalibrated else []
    if result.has_uneven_tone:
        return [*notes, f"The cameras of {source} {UNEVEN_TONE}."]
    if not (result.unmatched and is_mismatched(engine, result.unmatched)):
        return notes
    finding = (
        f"On {result.unmatched:.0%} of the frame, the views of {source} {MISMATCH}. "
        f"{MISMATCH_REMEDY}"
    )
    if result.unmatched > CONFIDENT_MISMATCH and not force:
        raise Error(f"{finding} --force writes them anyway.")
    return [*notes, finding]


def warn_of(findings: list[str]) -> None:
    for finding in findings:
        terminal.aside.print(f"warning: {finding}")
