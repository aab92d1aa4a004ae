"""The manifests of earlier bundle formats, read as the current one."""

from dataclasses import asdict
from typing import Any

from lfrt.model import DENSE, VIEWS, ColourKind, Description, Port, Watch

UNMATCHED_LIMIT = 0.03
RENAMED_IN_FORMAT_4 = {"each": "per_view_tensors", "whole": "whole_frame_tensors"}


def migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Without its number."""
    number = content.pop("format")
    if number <= 2:
        content = _from_format_2(content)
    if number <= 3:
        content = _from_format_3(content)
    return content


def _from_format_3(content: dict[str, Any]) -> dict[str, Any]:
    """Two fields of a stage had other names. Its grids were squares, which read as they are."""
    stages = [
        {RENAMED_IN_FORMAT_4.get(field, field): value for field, value in stage.items()}
        for stage in content["stages"]
    ]
    others = [_from_format_3(other) for other in content.get("others", [])]
    return {**content, "stages": stages, "others": others}


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """It had no description, so one is made for it."""
    geometry = content.pop("geometry")
    search = content.pop("search")
    tensors = content["tensors"]
    ours = geometry["positional"] or geometry["layout"] == "planes"
    layout = "batch" if ours else geometry["layout"]
    colour: ColourKind = "ycbcr" if geometry["planes"] == 3 else "luma"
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
