"""Bundle format 2, read as the current format. It had no description, so one is made for it."""

from dataclasses import asdict
from typing import Any

from lfrt.model import DENSE, VIEWS, Colour, Description, Port, Watch

UNMATCHED_LIMIT = 0.03


def from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    geometry, search, tensors = content.pop("geometry"), content.pop("search"), content["tensors"]
    ours = geometry["positional"] or geometry["layout"] == "planes"
    layout = "batch" if ours else geometry["layout"]
    colour: Colour = "ycbcr" if geometry["planes"] == 3 else "luma"
    maps = [Port("disparity", layout, "map")] if "disparity" in tensors else []
    description = Description(
        geometry["views_in"],
        geometry["views_out"],
        geometry["scale"],
        inputs=(Port(VIEWS, layout, colour),),
        outputs=(Port(DENSE, layout, colour), *maps),
        takes_positions=geometry["positional"],
        watches=(Watch("unmatched", UNMATCHED_LIMIT),) if "unmatched" in tensors else (),
        multiple=geometry["multiple"],
        scales_with_exposure=ours,
        preview="drafts" if "drafts" in tensors else None,
        arguments={"search": search} if search else {},
    )
    return {**content, "description": asdict(description)}
