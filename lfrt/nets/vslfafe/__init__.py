"""VS-LFAFE, at the paper's size, small, and in its ablations."""

import math
from functools import partial

from lfrt.nets.family import Family, Weights, children
from lfrt.nets.vslfafe.network import ABLATIONS, VSLFAFE, Config


def config_of(weights: Weights) -> Config:
    count = partial(children, weights)
    block = "body.layers.0."
    channels, _, views_in, _ = weights["upsample.0.weight"].shape
    single = count(f"{block}branches.angular.layers.0.0.")
    return Config(
        views_in=views_in,
        views_out=math.isqrt(len(weights["upsample.1.weight"]) // channels),
        channels=channels,
        blocks=weights["body.fuse.weight"].shape[1] // channels,
        spatial_layers=count(f"{block}branches.spatial.groups.0.layers."),
        angular_layers=count(f"{block}branches.angular.layers."),
        residual_layers=count(f"{block}attention.layers."),
        angular="single" if single else "view-selective",
        attention=bool(count(f"{block}attention.gate.")),
        over_blend="blend" in weights,
    )


SMALL = Config(
    channels=16, blocks=4, spatial_layers=1, angular_layers=2, residual_layers=1, over_blend=True
)
CONFIGS = {"vslfafe": Config(), "vslfafe-small": SMALL} | {
    f"vslfafe-{n}": c for n, c in ABLATIONS.items()
}
FAMILY = Family(VSLFAFE, CONFIGS, "upsample.", config_of)
