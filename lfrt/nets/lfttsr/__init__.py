"""The 4x pipeline of AHQRG, TTSR and LFREFINE."""

from functools import partial

from lfrt.nets.family import Family, Weights, children
from lfrt.nets.lfttsr.network import LFTTSR, PACKED_RADIUS, Config


def config_of(weights: Weights) -> Config:
    count = partial(children, weights)

    def widths(blending: str, ttsr: str) -> tuple[int, int, int]:
        layers = (f"ahqrg.{blending}", f"ttsr.{ttsr}", f"lfrefine.{blending}")
        first, second, third = (len(weights[f"{layer}.weight"]) for layer in layers)
        return first, second, third

    if count("ahqrg.filters."):
        return Config(
            widths("shallow", "shallow"),
            (count("ahqrg.filters."), count("lfrefine.filters.")),
            (count("ttsr.blocks."),),
            packed=True,
            radius=PACKED_RADIUS,
        )
    return Config(
        widths("lf_conv0.0", "MainNet.SFE.conv_head"),
        (count("ahqrg.lf_altblock."), count("lfrefine.lf_altblock.")),
        tuple(count(f"ttsr.MainNet.{name}.") for name in ("SFE.RBs", "RB11", "RB21", "RB31")),
    )


def around_ttsr(published: Weights, others: LFTTSR) -> Weights:
    """A published TTSR checkpoint, between an untrained AHQRG and LFREFINE."""
    others.zero_residuals()
    weights = {k: v for k, v in others.state_dict().items() if not k.startswith("ttsr.")}
    return weights | {f"ttsr.{k}": v for k, v in published.items() if not k.startswith("LTE_copy.")}


CONFIGS = {
    "lfttsr": Config(),
    "lfttsr-slim": Config((8, 8, 8), (2, 2), (1, 1, 1, 1)),
    "lfttsr-small": Config((32, 24, 32), (3, 6), (1,), packed=True, radius=PACKED_RADIUS),
}
FAMILY = Family(LFTTSR, CONFIGS, "ahqrg.", config_of)
