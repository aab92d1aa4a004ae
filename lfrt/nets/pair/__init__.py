"""`pair`: views along the line between two cameras."""

from lfrt.nets.family import Family, Weights, children
from lfrt.nets.pair.network import Config, Pair


def config_of(weights: Weights) -> Config:
    return Config(
        len(weights["edges.trunk.entry.weight"]), children(weights, "edges.trunk.layers.")
    )


FAMILY = Family(Pair, {"pair": Config()}, "edges.", config_of)
