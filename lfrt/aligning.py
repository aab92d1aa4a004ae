"""What `--rig` means for views that came from files."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from lfrt.core import alignment, terminal
from lfrt.core.errors import Error
from lfrt.core.intake import announced, orientation_over
from lfrt.core.orientation import Orientation
from lfrt.core.rig import Rig

LEAST_GAIN_DIFFERENCE = 0.09  # between the brightest camera and the darkest


def rig_and_order(
    frames: Sequence[NDArray[Any]], source: object, rig: str, orientation: str, *, is_rig: bool
) -> tuple[Rig | None, Orientation]:
    """`is_rig` is false for the corners of a dense scene, which one lens or one renderer made."""
    if rig in ("auto", "none"):
        found = (
            _fitted(frames, source) if rig == "auto" and is_rig and len(frames[0]) == 2 else None
        )
    elif len(frames[0]) == 2:
        found = Rig.load(rig)
    else:
        raise Error("A rig corrects four cameras, and this model takes more. Leave --rig out.")
    if found and orientation == "auto":
        return found, announced(found.orientation, source)
    return found, orientation_over(frames, source, orientation)


def _fitted(frames: Sequence[NDArray[Any]], source: object) -> Rig | None:
    tracks = alignment.track(frames)
    alignment.check_arrangement(tracks, source)
    try:
        rig = Rig.from_tracks(tracks)
    except alignment.TextureError as error:
        if min(tracks.size) >= 128:  # a thumbnail never has enough corners
            terminal.aside.print(f"note: {source} is taken as aligned. {error}")
        return None
    if (
        rig.report["misalignment"] < alignment.ALIGNED
        and rig.report["gain_difference"] < LEAST_GAIN_DIFFERENCE
    ):
        return None
    terminal.aside.print(f"Aligning {source}. {rig} --rig none leaves them as they are.")
    return rig
