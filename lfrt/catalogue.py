"""Models by name: our networks, their checkpoints, and a user's own file or module."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lfrt.core.errors import Error
from lfrt.export.frontend.checkpoints import load_weights, plain_name, read_weights
from lfrt.export.frontend.discovery import source_for
from lfrt.export.frontend.hints import Hints
from lfrt.export.frontend.onnx_file import OnnxFile
from lfrt.export.frontend.research_code import find_factory, follows_basiclfsr, make_module
from lfrt.export.frontend.sources import Source
from lfrt.model import Description
from lfrt.nets import distgasr, guided, lfttsr, live, pair, vslfafe
from lfrt.nets.family import children

SHIPPED = Path(__file__).parent / "nets" / "weights"
FAMILIES = (live.FAMILY, pair.FAMILY, guided.FAMILY, distgasr.FAMILY, lfttsr.FAMILY, vslfafe.FAMILY)
NETWORKS = {name: config for family in FAMILIES for name, config in family.configs.items()}


def shipped_weights(name: str) -> Path | None:
    path = SHIPPED / f"{name}.safetensors"
    return path if name in NETWORKS and path.is_file() else None


def make(config: Any, seed: int = 0) -> Any:
    """Untrained. The seed fixes the weights, so a bundle of them can be checked later."""
    family = next(f for f in FAMILIES if type(config) in map(type, f.configs.values()))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return family.network(config).eval()


def from_checkpoint(path: Path, *, trusted: bool = False) -> Any:
    weights = {plain_name(k): v for k, v in read_weights(path, trusted=trusted).items()}
    if children(weights, "MainNet."):
        weights = lfttsr.around_ttsr(weights, make(NETWORKS["lfttsr"]))
        logging.getLogger("lfrt").warning(
            "%s holds TTSR alone, so AHQRG and LFREFINE pass their input on. "
            "`lfrt train --from` trains them.",
            path,
        )
    family = next((f for f in FAMILIES if children(weights, f.marker)), FAMILIES[-1])
    try:
        network = make(family.config_of(weights))
    except (KeyError, IndexError, ValueError) as error:
        raise Error(
            f"{path} is not a checkpoint of one of lfrt's networks: it lacks {error}. "
            f"For your own network, name it as FILE.py:NAME --weights {path}"
        ) from error
    load_weights(network, weights, path)
    return network


@dataclass(frozen=True)
class Spec:
    """A model as the command line names it."""

    model: str
    weights: Path | None = None
    hints: Hints = field(default_factory=Hints)
    random_weights: bool = False
    trust_checkpoint: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    description: Description | None = None  # of a bundle that was built from it
    sizes: Sequence[tuple[int, int]] = ()  # at which it is known to run


def open_source(spec: Spec) -> Source:
    path = Path(spec.model)
    if spec.random_weights and (spec.weights or path.is_file()):
        raise Error("--random-weights would throw the given weights away. Leave one of them out.")
    if spec.model in NETWORKS and not path.is_file():
        return _ours(spec, spec.model, spec.weights or shipped_weights(spec.model))
    if path.is_file() and spec.weights:
        raise Error(f"{path} holds its own weights. --weights goes with FILE.py:NAME.")
    if path.suffix.lower() == ".py":
        raise Error(f"Name the class or function in {path} that makes the network: {path}:NAME")
    if path.is_file() and path.suffix.lower() == ".onnx":
        return source_for(OnnxFile.read(path), path.stem, spec.hints, spec.description)
    if path.is_file():
        return _ours(spec, path.stem, path)
    if ":" in spec.model:
        return _users_module(spec)
    raise Error(
        f"{spec.model} is not a model. Name a checkpoint, an .onnx file, FILE.py:NAME or one of "
        f"{', '.join(NETWORKS)}."
    )


def _ours(spec: Spec, name: str, weights: Path | None) -> Source:
    if spec.random_weights:
        network = make(NETWORKS[name])
    elif weights:
        network = from_checkpoint(weights, trusted=spec.trust_checkpoint)
    else:
        raise Error(
            f"{name} has no shipped weights. Give --weights, or --random-weights to time it."
        )
    for argument, value in spec.arguments.items():
        if argument != "search" or not hasattr(network, "searching"):
            raise Error(f"{name} has no {argument}. Leave that option out.")
        if not re.fullmatch("global|[0-8]", str(value)):
            raise Error(f"--search is `global` or a radius of 0 to 8 pixels, not {value!r}.")
        network = network.searching(None if value == "global" else int(value))
    return replace(source_for(network, name, spec.hints), random_weights=spec.random_weights)


def _users_module(spec: Spec) -> Source:
    factory = find_factory(spec.model)
    hints = spec.hints
    arguments = dict(spec.arguments)
    is_conventional = follows_basiclfsr(spec.model, factory, arguments)
    if is_conventional:
        hints = _basiclfsr_hints(spec)
        assert hints.grids
        taken, made = (shape[1] for shape in hints.grids)
        usual = {"angRes": taken, "angRes_in": taken, "angRes_out": made}
        arguments = usual | {"scale_factor": hints.scale, "device": "cpu"} | arguments
    network, untrained = make_module(spec.model, factory, arguments)
    if spec.weights:
        load_weights(
            network, read_weights(spec.weights, trusted=spec.trust_checkpoint), spec.weights
        )
    is_random = spec.random_weights or (untrained and not spec.weights)
    source = source_for(
        network,
        Path(spec.model).name,
        Hints() if spec.description else hints,
        spec.description,
        spec.sizes,
        is_tested=not (is_random or is_conventional),
    )
    return replace(
        source,
        description=replace(source.description, arguments=dict(spec.arguments)),
        random_weights=is_random,
    )


def _basiclfsr_hints(spec: Spec) -> Hints:
    """Its checkpoints record the views and the scale only in their names."""
    hints = spec.hints
    name = spec.weights.name if spec.weights else ""
    known = spec.description
    if known:
        return Hints(views=(known.views_in, known.views_out), scale=known.scale)
    views = (5, 5)
    scale = 1
    if named := re.search(r"_(\d+)x\1_(\d+)x(\2)?_", name):
        views = (int(named[1]), int(named[2 if named[3] else 1]))
        scale = 1 if named[3] else int(named[2])
    elif not (hints.scale or hints.views):
        raise Error(
            f"{spec.model} takes BasicLFSR's `args`. Say what for, as in --views 5:5 --scale 4."
        )
    return replace(hints, views=hints.views or views, scale=hints.scale or scale)
