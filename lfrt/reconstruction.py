"""An engine on views that came from a file, where a bad match may be refused."""

from functools import partial
from typing import Any

from numpy.typing import NDArray

from lfrt.core import terminal
from lfrt.core.errors import Error
from lfrt.core.orientation import Orientation
from lfrt.core.paper_tiling import run_paper_tiles
from lfrt.runtime.engine import Engine
from lfrt.runtime.selection import Position
from lfrt.runtime.stats import UNMATCHED_LIMIT, Stats

CONFIDENT_MISMATCH = 0.4


def reconstruct(
    engine: Engine, cameras: NDArray[Any], tiling: str, select: list[Position] | None = None
) -> NDArray[Any]:
    network = partial(engine, select=select)
    if tiling == "paper":
        return run_paper_tiles(network, cameras, engine.manifest.geometry.scale)
    dense: NDArray[Any] = network(cameras)
    return dense


def in_stored_order(
    engine: Engine,
    cameras: NDArray[Any],
    order: Orientation,
    wanted: list[Position] | None,
    tiling: str = "exact",
) -> NDArray[Any]:
    """The cameras, the positions and the result are all as stored. Wanted views form one row."""
    positions = wanted and [order.position(p, engine.manifest.geometry.views_out) for p in wanted]
    views = reconstruct(engine, order.apply(cameras), tiling, positions)
    return views[None] if wanted else order.undo(views)


def check_match(source: object, stats: Stats, force: bool) -> None:
    """Of the last frame."""
    if stats.unmatched is None or stats.unmatched <= UNMATCHED_LIMIT:
        return
    finding = (
        f"On {stats.unmatched:.0%} of the frame, the views of {source} match at no disparity that "
        "the model covers, which makes ghosts. Shrink the views if the parallax is large, and "
        "check that they are rectified, equally exposed and in row-major order."
    )
    if stats.unmatched > CONFIDENT_MISMATCH and not force:
        raise Error(f"{finding} --force writes them anyway.")
    terminal.aside.print(f"warning: {finding}")
