"""The weights and the recipe that a training run starts from."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from lfrt import catalogue
from lfrt.core.errors import Error
from lfrt.nets.lfttsr.network import LFTTSR
from lfrt.nets.vslfafe.network import VSLFAFE, Config
from lfrt.training.recipes import RECIPES, Recipe

SHALLOW_GAIN = 4.0


def starting_point(
    name: str | None, start_from: str | None, recipe: str | None, seed: int
) -> tuple[Any, Recipe]:
    if name and start_from:
        raise Error("--from decides the network. Leave --network out.")
    for option, given, known in (
        ("network", name, catalogue.NETWORKS),
        ("recipe", recipe, RECIPES),
    ):
        if given is not None and given not in known:
            raise Error(f"There is no {option} {given!r}. Choose from {', '.join(known)}.")
    if start_from:
        network = catalogue.from_checkpoint(
            catalogue.shipped_weights(start_from) or Path(start_from)
        )
        return network, RECIPES[recipe or "fine-tune"]
    config = catalogue.NETWORKS[name or "vslfafe"]
    network = (
        initialised(config, seed) if isinstance(config, Config) else catalogue.make(config, seed)
    )
    if isinstance(network, LFTTSR):
        network.zero_residuals()
        return network, RECIPES[recipe or ("lfttsr-small" if network.config.packed else "lfttsr")]
    usual = name if name in RECIPES else "quick" if name == "vslfafe-small" else "paper"
    return network, RECIPES[recipe or str(usual)]


def initialised(config: Config, seed: int) -> VSLFAFE:
    """A network whose signal keeps its scale through the layers. The paper names no scheme."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        network = VSLFAFE(config)
        for conv in network.modules():
            if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                nn.init.normal_(conv.weight, std=conv.weight[0].numel() ** -0.5)
                conv.bias.zero_()
        assert network.shallow.bias is not None
        network.shallow.weight *= SHALLOW_GAIN  # luma varies little around mid-grey
        network.shallow.bias -= 0.5 * network.shallow.weight.sum((1, 2, 3))
        network.reconstruct.weight *= 0.1
        if config.over_blend:  # start from the blend itself, or else from mid-grey
            network.get_parameter("upsample.1.weight").mul_(0.01)
        else:
            network.get_parameter("reconstruct.bias").fill_(0.5)
    return network
