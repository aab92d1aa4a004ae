"""The model that a user names, as something that can be run and traced."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import torch
from numpy.typing import NDArray
from torch import nn

from lfrt import catalogue
from lfrt.core.errors import Error, brief
from lfrt.core.layouts import captured_indices
from lfrt.export.frontend.checkpoints import load_weights, read_weights
from lfrt.export.frontend.module_layout import (
    LAYOUTS,
    PLANES,
    dense_views,
    from_module_layout,
    graph_inputs,
    result_shape,
    to_module_layout,
)
from lfrt.export.frontend.research_code import Adapted, find_factory, make_module, takes_options
from lfrt.export.graph import OPSET, Graph, from_proto
from lfrt.nets.guided.network import Guided
from lfrt.nets.lfttsr.network import LFTTSR
from lfrt.nets.lfttsr.resizing import SCALE
from lfrt.runtime.bundle.manifest import Geometry

WHOLE_GRID_PIXELS = 128 * 128  # past this, all of a positional model's views would fill the memory


@dataclass(frozen=True)
class Source:
    name: str
    network: nn.Module | Graph
    geometry: Geometry
    random_weights: bool = False
    fixed_size: tuple[int, int] | None = None  # the only view size that an ONNX file takes
    device: str = "cpu"
    search: str | None = None

    def trial(self, *sides: int) -> tuple[int, ...]:
        """A trial frame's sides. A pipeline's pixel costs hundreds of times another network's."""
        return tuple(-(-side // 3) for side in sides) if self.geometry.layout == PLANES else sides

    def __call__(self, luma: NDArray[Any]) -> NDArray[Any]:
        """The reference result: float luma (IN, IN, H, W) to (OUT, OUT, H·scale, W·scale)."""
        geometry, (height, width) = self.geometry, luma.shape[2:]
        planes, *positions = graph_inputs(luma, geometry).values()
        if positions and height * width > WHOLE_GRID_PIXELS:
            rows = np.split(positions[0], geometry.views_out)
            result = np.concatenate([self._forward(planes, row) for row in rows])
        else:
            result = self._forward(to_module_layout(planes, geometry), *positions)
        side, scale = geometry.views_out, geometry.scale
        expected = result_shape(geometry, *planes.shape[2:])
        if result.shape != expected:
            raise Error(
                f"{self.name} returns {result.shape} for {geometry.views_in}x{geometry.views_in} "
                f"views of {width}x{height}, where a {side}x{side} {geometry.layout} at scale "
                f"{scale} is {expected}. Set --layout, --views and --scale to what it does."
            )
        return dense_views(from_module_layout(result, geometry), geometry, (height, width))

    def _forward(self, image: NDArray[Any], *positions: NDArray[Any]) -> NDArray[Any]:
        if isinstance(self.network, Graph):
            return self.network.run({self.network.inputs[0]: image})[self.network.outputs[0]]
        try:
            with torch.no_grad():
                result = self.network.to(self.device)(
                    *(torch.tensor(a, device=self.device) for a in (image, *positions))
                )
        except Exception as error:  # the user's code may raise anything
            raise Error(
                f"{self.name} fails on a {self.geometry.layout} of shape {image.shape} "
                f"({brief(error)}). Set --layout and --views to what it takes."
            ) from error
        result = result[0] if positions else result
        if not isinstance(result, torch.Tensor):
            raise Error(
                f"{self.name} returns a {type(result).__name__}. Make it return one tensor."
            )
        return result.cpu().numpy()


@dataclass(frozen=True)
class Spec:
    """A model as the command line names it."""

    model: str
    weights: Path | None = None
    layout: str | None = None
    views: tuple[int, int] | None = None
    scale: int | None = None
    random_weights: bool = False
    trust_checkpoint: bool = False
    search: str | None = None


def open_source(spec: Spec) -> Source:
    source = _opened(spec)
    if spec.search is None:
        return source
    if not isinstance(source.network, LFTTSR):
        raise Error(f"{source.name} has no search. Leave --search out.")
    if not re.fullmatch("global|[0-8]", spec.search):
        raise Error(f"--search is `global` or a radius of 0 to 8 pixels, not {spec.search!r}.")
    radius = None if spec.search == "global" else int(spec.search)
    return replace(source, network=source.network.searching(radius), search=spec.search)


def _opened(spec: Spec) -> Source:
    path = Path(spec.model)
    if spec.random_weights and (spec.weights or path.is_file()):
        raise Error("--random-weights would throw the given weights away. Leave one of them out.")
    if spec.model in catalogue.NETWORKS and not path.is_file():
        return _ours(spec, spec.model, spec.weights or catalogue.shipped_weights(spec.model))
    if path.is_file() and spec.weights:
        raise Error(f"{path} holds its own weights. --weights goes with FILE.py:NAME.")
    if path.suffix.lower() == ".py":
        raise Error(f"Name the class or function in {path} that makes the network: {path}:NAME")
    if path.is_file():
        return (
            _onnx_file(spec, path)
            if path.suffix.lower() == ".onnx"
            else _ours(spec, path.stem, path)
        )
    if ":" in spec.model:
        return _users_module(spec)
    raise Error(
        f"{spec.model} is not a model. Name a checkpoint, an .onnx file, FILE.py:NAME or one of "
        f"{', '.join(catalogue.NETWORKS)}."
    )


def _ours(spec: Spec, name: str, weights: Path | None) -> Source:
    if spec.random_weights:
        network = catalogue.make(catalogue.NETWORKS[name])
    elif weights:
        network = catalogue.from_checkpoint(weights, trusted=spec.trust_checkpoint)
    else:
        raise Error(
            f"{name} has no shipped weights. Give --weights, or --random-weights to time it."
        )
    geometry = Geometry(network.config.views_in, network.config.views_out)
    if isinstance(network, Guided):
        geometry = replace(geometry, planes=3, positional=True, layout="stack")
    if isinstance(network, LFTTSR):
        geometry = replace(geometry, scale=SCALE, planes=network.config.planes, layout=PLANES)
    if _geometry(spec, geometry) != geometry:
        raise Error(f"{name} states its own layout, views and scale. Leave those options out.")
    return Source(name, network, geometry, spec.random_weights)


def _geometry(spec: Spec, default: Geometry) -> Geometry:
    views_in, views_out = spec.views or (default.views_in, default.views_out)
    captured_indices(views_in, views_out)
    if spec.layout not in (None, default.layout, *LAYOUTS) or (
        spec.scale is not None and spec.scale < 1
    ):
        raise Error(f"--layout is one of {', '.join(LAYOUTS)}, and --scale is at least 1.")
    layout, scale = spec.layout or default.layout, spec.scale or default.scale
    return replace(default, views_in=views_in, views_out=views_out, layout=layout, scale=scale)


def _users_module(spec: Spec) -> Source:
    factory = find_factory(spec.model)
    geometry = _geometry(spec, _basiclfsr_default(spec) if takes_options(factory) else Geometry())
    network = make_module(spec.model, factory, geometry)
    if spec.weights:
        load_weights(
            network, read_weights(spec.weights, trusted=spec.trust_checkpoint), spec.weights
        )
    adapted = Adapted(network.cpu().float(), geometry).eval()
    return Source(Path(spec.model).name, adapted, geometry, spec.random_weights)


def _basiclfsr_default(spec: Spec) -> Geometry:
    """Its checkpoints record the views and the scale only in their names."""
    if named := re.search(r"_(\d+)x\1_(\d+)x_", spec.weights.name if spec.weights else ""):
        return Geometry(int(named[1]), int(named[1]), int(named[2]))
    if not (spec.scale or spec.views):
        raise Error(
            f"{spec.model} takes BasicLFSR's `args`. Say what for, as in --views 5:5 --scale 4."
        )
    return Geometry(5, 5)


def _onnx_file(spec: Spec, path: Path) -> Source:
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path))
        graph = from_proto(onnx.version_converter.convert_version(model, OPSET))
    except Error:
        raise
    except Exception as error:  # protobuf, the converter and the file system each have their own
        raise Error(
            f"Cannot read {path} ({brief(error)}). Export it again at opset {OPSET}."
        ) from error
    if len(graph.inputs) != 1 or len(graph.outputs) != 1:
        raise Error(f"{path} must have one input and one output. Export it again that way.")
    geometry = _geometry(spec, Geometry())
    described = next(i for i in model.graph.input if graph.inputs[0].endswith(f".{i.name}"))
    sides = [axis.dim_value for axis in described.type.tensor_type.shape.dim[-2:]]
    per_view = 1 if geometry.layout == "stack" else geometry.views_in
    fixed = (sides[0] // per_view, sides[1] // per_view) if len(sides) == 2 and all(sides) else None
    return Source(path.stem, graph, geometry, fixed_size=fixed)
