"""What the catalogue knows of each kind of network."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

Weights = dict[str, Tensor]


class Family(NamedTuple):
    network: Callable[[Any], nn.Module]  # from a config; the module carries its `description`
    configs: Mapping[str, Any]  # by the name of each size
    marker: str  # starts a key that only its checkpoints have
    config_of: Callable[[Weights], Any]


def children(weights: Weights, prefix: str) -> int:
    return len(
        {key.removeprefix(prefix).split(".")[0] for key in weights if key.startswith(prefix)}
    )
