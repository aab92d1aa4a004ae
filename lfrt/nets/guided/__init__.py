"""`guided`: a plane sweep, and small networks for each view."""

from lfrt.nets.family import Family, Weights, children
from lfrt.nets.guided.network import Config, Guided


def config_of(weights: Weights) -> Config:
    return Config(
        plane_channels=len(weights["volume.plane.entry.weight"]),
        volume_channels=len(weights["volume.head.weight"]),
        context_channels=len(weights["volume.context.entry.weight"]),
        context_layers=children(weights, "volume.context.layers."),
        guess_channels=len(weights["guess.trunk.entry.weight"]),
        guess_layers=children(weights, "guess.trunk.layers."),
        hint_channels=len(weights["guess.hints.weight"]),
        pixel_channels=len(weights["choice.entry.weight"]),
        choice_layers=children(weights, "choice.layers."),
        blend_layers=children(weights, "blend.layers."),
    )


FAMILY = Family(Guided, {"guided": Config()}, "volume.", config_of)
