"""Our networks by name, and from their weights alone."""

import logging
import math
from functools import partial
from pathlib import Path

import torch

from lfrt.core.errors import Error
from lfrt.export.frontend.checkpoints import Weights, load_weights, plain_name, read_weights
from lfrt.nets.distgasr import network as distgasr
from lfrt.nets.guided import network as guided
from lfrt.nets.lfttsr import network as lfttsr
from lfrt.nets.vslfafe import network as vslfafe

SHIPPED = Path(__file__).parent / "nets" / "weights"

Network = vslfafe.VSLFAFE | guided.Guided | distgasr.DistgASR | lfttsr.LFTTSR
Config = vslfafe.Config | guided.Config | distgasr.Config | lfttsr.Config

NETWORKS: dict[str, Config] = {
    "guided": guided.Config(),
    "distgasr": distgasr.Config(),
    "vslfafe": vslfafe.Config(),
    "vslfafe-small": vslfafe.Config(
        channels=16,
        blocks=4,
        spatial_layers=1,
        angular_layers=2,
        residual_layers=1,
        over_blend=True,
    ),
    **{f"vslfafe-{name}": config for name, config in vslfafe.ABLATIONS.items()},
    "lfttsr": lfttsr.Config(),
    "lfttsr-slim": lfttsr.Config((8, 8, 8), (2, 2), (1, 1, 1, 1)),
    "lfttsr-small": lfttsr.Config(
        (32, 24, 32), (3, 6), (1,), packed=True, radius=lfttsr.PACKED_RADIUS
    ),
}


def shipped_weights(name: str) -> Path | None:
    path = SHIPPED / f"{name}.safetensors"
    return path if name in NETWORKS and path.is_file() else None


def make(config: Config, seed: int = 0) -> Network:
    """Untrained. The seed fixes the weights, so a bundle of them can be checked later."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if isinstance(config, guided.Config):
            return guided.Guided(config).eval()
        if isinstance(config, distgasr.Config):
            return distgasr.DistgASR(config).eval()
        if isinstance(config, lfttsr.Config):
            return lfttsr.LFTTSR(config).eval()
        return vslfafe.VSLFAFE(config).eval()


def from_checkpoint(path: Path, *, trusted: bool = False) -> Network:
    weights = {plain_name(k): v for k, v in read_weights(path, trusted=trusted).items()}
    if _children(weights, "MainNet."):
        weights = _around_ttsr(weights)
        logging.getLogger("lfrt").warning(
            "%s holds TTSR alone, so AHQRG and LFREFINE pass their input on. "
            "`lfrt train --from` trains them.",
            path,
        )
    try:
        network = make(_config(weights))
    except (KeyError, IndexError, ValueError) as error:
        raise Error(
            f"{path} is not a checkpoint of one of lfrt's networks: it lacks {error}. "
            f"For your own network, name it as FILE.py:NAME --weights {path}"
        ) from error
    load_weights(network, weights, path)
    return network


def _around_ttsr(published: Weights) -> Weights:
    """A published TTSR checkpoint, between an untrained AHQRG and LFREFINE."""
    others = make(lfttsr.Config())
    assert isinstance(others, lfttsr.LFTTSR)
    others.zero_residuals()
    weights = {k: v for k, v in others.state_dict().items() if not k.startswith("ttsr.")}
    return weights | {f"ttsr.{k}": v for k, v in published.items() if not k.startswith("LTE_copy.")}


def _children(weights: Weights, prefix: str) -> int:
    return len(
        {key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)}
    )


def _config(weights: Weights) -> Config:
    if _children(weights, "ahqrg."):
        return _lfttsr_config(weights)
    if _children(weights, "volume."):
        return _guided_config(weights)
    return (
        _distgasr_config(weights) if _children(weights, "DistgGroup.") else _vslfafe_config(weights)
    )


def _lfttsr_config(weights: Weights) -> lfttsr.Config:
    count = partial(_children, weights)

    def widths(blending: str, ttsr: str) -> tuple[int, int, int]:
        layers = (f"ahqrg.{blending}", f"ttsr.{ttsr}", f"lfrefine.{blending}")
        first, second, third = (len(weights[f"{layer}.weight"]) for layer in layers)
        return first, second, third

    if count("ahqrg.filters."):
        return lfttsr.Config(
            widths("shallow", "shallow"),
            (count("ahqrg.filters."), count("lfrefine.filters.")),
            (count("ttsr.blocks."),),
            packed=True,
            radius=lfttsr.PACKED_RADIUS,
        )
    return lfttsr.Config(
        widths("lf_conv0.0", "MainNet.SFE.conv_head"),
        (count("ahqrg.lf_altblock."), count("lfrefine.lf_altblock.")),
        tuple(count(f"ttsr.MainNet.{name}.") for name in ("SFE.RBs", "RB11", "RB21", "RB31")),
    )


def _distgasr_config(weights: Weights) -> distgasr.Config:
    channels = len(weights["init_conv.weight"])
    return distgasr.Config(
        channels=channels,
        groups=_children(weights, "DistgGroup.Group."),
        blocks=_children(weights, "DistgGroup.Group.0.Blocks."),
        views_out=math.isqrt(len(weights["UpSample.2.weight"]) // channels),
    )


def _guided_config(weights: Weights) -> guided.Config:
    return guided.Config(
        plane_channels=len(weights["volume.plane.entry.weight"]),
        volume_channels=len(weights["volume.head.weight"]),
        context_channels=len(weights["volume.context.entry.weight"]),
        context_layers=_children(weights, "volume.context.layers."),
        guess_channels=len(weights["guess.trunk.entry.weight"]),
        guess_layers=_children(weights, "guess.trunk.layers."),
        hint_channels=len(weights["guess.hints.weight"]),
        pixel_channels=len(weights["choice.entry.weight"]),
        choice_layers=_children(weights, "choice.layers."),
        blend_layers=_children(weights, "blend.layers."),
    )


def _vslfafe_config(weights: Weights) -> vslfafe.Config:
    count = partial(_children, weights)
    block = "body.layers.0."
    channels, _, views_in, _ = weights["upsample.0.weight"].shape
    single = count(f"{block}branches.angular.layers.0.0.")
    return vslfafe.Config(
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
