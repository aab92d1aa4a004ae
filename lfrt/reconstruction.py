"""An engine on views that came from a file, where a bad match may be refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.core import terminal
from lfrt.core.colour import found_bits
from lfrt.core.errors import Error
from lfrt.core.orientation import Orientation
from lfrt.core.paper_tiling import run_paper_tiles
from lfrt.runtime.engine import Engine
from lfrt.runtime.selection import Position

CONFIDENT_MISMATCH = 0.4
MISMATCH = "match at no disparity that the model covers, which makes ghosts"
MISMATCH_REMEDY = (
    "Check that they are of one moment and in row-major order, and shrink them if the parallax "
    "is large."
)


class Result(NamedTuple):
    views: NDArray[Any]
    unmatched: float | None  # the share of the frame, for a model that watches it


def reconstruct(
    engine: Engine,
    cameras: NDArray[Any],
    tiling: str = "exact",
    select: list[Position] | None = None,
    images: Mapping[str, Any] | None = None,
) -> Result:
    shares = []

    def network(views: NDArray[Any]) -> NDArray[Any]:
        made: NDArray[Any] = engine(views, select=select, images=images)
        shares.append(engine.stats.unmatched)
        return made

    if tiling == "paper":
        if images:
            raise Error("The paper's tiling takes views only. Leave --tiling out.")
        dense = run_paper_tiles(network, cameras, engine.manifest.description.scale)
    else:
        dense = network(cameras)
    known = [share for share in shares if share is not None]
    return Result(dense, float(np.mean(known)) if known else None)


def in_stored_order(
    engine: Engine,
    cameras: NDArray[Any],
    order: Orientation,
    wanted: list[Position] | None,
    tiling: str = "exact",
    images: Mapping[str, Any] | None = None,
) -> Result:
    """The cameras, the positions and the result are all as stored. Wanted views form one row."""
    positions = wanted and [
        order.position(p, engine.manifest.description.views_out) for p in wanted
    ]
    views, unmatched = reconstruct(engine, order.apply(cameras), tiling, positions, images)
    if views.dtype == np.uint16:  # an overshoot must not make a 10-bit result look like 12 bits
        np.minimum(views, 2 ** (found_bits(cameras) or 16) - 1, out=views)
    return Result(views[None] if wanted else order.undo(views), unmatched)


def is_mismatched(engine: Engine, unmatched: float | None) -> bool:
    limits = {watch.name: watch.limit for watch in engine.manifest.description.watches}
    return unmatched is not None and unmatched > limits["unmatched"]


def check_match(source: object, engine: Engine, unmatched: float | None, force: bool) -> None:
    if not (unmatched and is_mismatched(engine, unmatched)):
        return
    finding = (
        f"On {unmatched:.0%} of the frame, the views of {source} {MISMATCH}. {MISMATCH_REMEDY}"
    )
    if unmatched > CONFIDENT_MISMATCH and not force:
        raise Error(f"{finding} --force writes them anyway.")
    terminal.aside.print(f"warning: {finding}")
