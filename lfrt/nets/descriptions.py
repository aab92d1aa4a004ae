"""The descriptions that several networks share."""

from dataclasses import replace

from lfrt.model import DENSE, VIEWS, Description, Port, Watch

UNMATCHED_LIMIT = 0.03  # occlusion and noise alone leave about 0.01

# YCbCr corners and positions, to YCbCr views, their disparities and the unmatched share.
VIEWS_AT_POSITIONS = Description(
    inputs=(Port(VIEWS, "batch", "ycbcr"),),
    outputs=(Port(DENSE, "batch", "ycbcr", key=0), Port("disparity", "batch", "map", key=1)),
    takes_positions=True,
    watches=(Watch("unmatched", UNMATCHED_LIMIT, key=2),),
    scales_with_exposure=True,
)


def views_in_a_mosaic(views_in: int, views_out: int) -> Description:
    return replace(Description.of("mosaic", (views_in, views_out)), scales_with_exposure=True)
