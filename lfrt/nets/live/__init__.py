"""`live`: geometry once for each camera, then one kernel for the views."""

from lfrt.nets.family import Family, Weights, children
from lfrt.nets.live.network import Config, Live


def config_of(weights: Weights) -> Config:
    return Config(
        sweep_channels=len(weights["sweep.trunk.entry.weight"]),
        sweep_layers=children(weights, "sweep.trunk.layers."),
        refine_channels=len(weights["refine.trunk.entry.weight"]),
        refine_layers=children(weights, "refine.trunk.layers."),
    )


FAMILY = Family(Live, {"live": Config()}, "sweep.", config_of)
