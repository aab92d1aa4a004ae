"""Weights from the files that people have, loaded without running anything in them."""

import argparse
import pathlib
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from lfrt.core.errors import Error, brief

Weights = dict[str, Tensor]

# Where both exist, the averaged weights are the ones that are published.
WRAPPERS = ("params_ema", "params", "state_dict", "model_state_dict", "model", "net")
PREFIXES = ("module", "_orig_mod")  # of DataParallel and torch.compile
SHOWN_KEYS = 4


def read_weights(path: Path, *, trusted: bool = False) -> Weights:
    content = _read(path, trusted)
    while isinstance(content, Mapping) and not _is_weights(content):
        inner = [content.get(key) for key in WRAPPERS]
        content = next((c for c in inner if isinstance(c, Mapping | nn.Module)), None)
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        raise Error(f"{path} holds no weights. Save a state dict, bare or under `state_dict`.")
    return dict(content)


def _is_weights(content: Mapping[Any, Any]) -> bool:
    return bool(content) and all(isinstance(value, Tensor) for value in content.values())


def _read(path: Path, trusted: bool) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # safetensors: a length, then a JSON header
                return load_file(path)
        with torch.serialization.safe_globals(_harmless_classes()):
            try:
                return torch.load(path, map_location="cpu", weights_only=not trusted)
            except Exception as error:
                if "GLOBAL " not in str(error):
                    raise
                name = str(error).split("GLOBAL ")[1].split()[0]
                raise Error(
                    f"{path} holds a {name}, and unpickling it could run code. Save only the "
                    "state dict, or pass --trust-checkpoint if you trust the file."
                ) from error
    except Error:
        raise
    except FileNotFoundError as error:
        raise Error(f"{path} does not exist. Check the path.") from error
    except Exception as error:  # the loaders raise whatever a damaged file trips over
        cause = "not PyTorch's format" if "weights_only" in str(error) else brief(error, 120)
        raise Error(f"{path} is not a whole checkpoint ({cause}). Copy it again.") from error


def _harmless_classes() -> list[Any]:
    """What training scripts save beside the weights: options, paths and NumPy numbers."""
    scalar = np.float64(0).__reduce__()[0]
    array = np.zeros(0).__reduce__()[0]
    numbers = [type(np.dtype(kind)) for kind in ("f2", "f4", "f8", "i4", "i8", "u1", "?")]
    from_numpy_1 = [
        (scalar, "numpy.core.multiarray.scalar"),
        (array, "numpy.core.multiarray._reconstruct"),
    ]
    options = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath]
    return [scalar, array, np.dtype, np.ndarray, *numbers, *from_numpy_1, *options]


def plain_name(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in PREFIXES)


def load_weights(module: nn.Module, weights: Weights, source: object) -> None:
    """Every key must match, apart from the prefixes that wrappers add on either side."""
    expected = module.state_dict()
    weights = _without_common_prefix(weights, {plain_name(key) for key in expected})
    if weights.keys() != expected.keys():
        part_tensor_names = {plain_name(key): key for key in expected}
        weights = {
            part_tensor_names.get(plain_name(key), key): value for key, value in weights.items()
        }
    faults = {
        "lacks": [key for key in expected if key not in weights],
        "has surplus": [key for key in weights if key not in expected],
        "has another shape for": [
            f"{key} ({list(value.shape)}, not {list(expected[key].shape)})"
            for key, value in weights.items()
            if key in expected and value.shape != expected[key].shape
        ],
        "has NaN in": [key for key, value in weights.items() if value.isnan().any()],
    }
    if found := [f"{fault} {_some(keys)}" for fault, keys in faults.items() if keys]:
        raise Error(
            f"{source} {'; it '.join(found)}. Use weights that were trained for this network."
        )
    nn.Module.load_state_dict(module, weights)  # research code overrides it, to hide mismatches


def _without_common_prefix(weights: Weights, wanted: set[str]) -> Weights:
    """Lightning and GAN trainers save the network as an attribute of something larger."""
    plain = {plain_name(key): value for key, value in weights.items()}
    if not wanted or wanted <= plain.keys():
        return weights
    longest = max(wanted, key=len)
    prefixes = [key.removesuffix(longest) for key in plain if key.endswith(f".{longest}")]
    matching = [prefix for prefix in prefixes if {prefix + key for key in wanted} == plain.keys()]
    return (
        {key.removeprefix(matching[0]): value for key, value in plain.items()}
        if matching
        else weights
    )


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - SHOWN_KEYS} more" if len(keys) > SHOWN_KEYS else ""
    return ", ".join(keys[:SHOWN_KEYS]) + more
