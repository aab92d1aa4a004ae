"""DistgASR."""

import math

from lfrt.nets.distgasr.network import Config, DistgASR
from lfrt.nets.family import Family, Weights, children


def config_of(weights: Weights) -> Config:
    channels = len(weights["init_conv.weight"])
    return Config(
        channels=channels,
        groups=children(weights, "DistgGroup.Group."),
        blocks=children(weights, "DistgGroup.Group.0.Blocks."),
        views_out=math.isqrt(len(weights["UpSample.2.weight"]) // channels),
    )


FAMILY = Family(DistgASR, {"distgasr": Config()}, "DistgGroup.", config_of)
