"""A user's ONNX file, as a module."""

import re
from pathlib import Path

import onnx
import onnx.version_converter
import onnx_ir as ir
import torch
from torch import Tensor, nn

from lfrt.core.errors import Error, brief
from lfrt.export.frontend.simplifying import simplified
from lfrt.graphs.evaluation import Session
from lfrt.graphs.graph import OPSET

FILE_INPUT = "given"
FILE_OUTPUT = "made"


class OnnxFile(nn.Module):
    """It has one input and one output, and ONNX Runtime runs it."""

    def __init__(self, graph: ir.Graph, shape: list[int]) -> None:
        """`shape` is the input's, with 0 for an axis of any length."""
        super().__init__()
        self.graph = graph
        self.shape = shape
        self._session = Session(graph)

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        try:
            model = ir.from_proto(onnx.version_converter.convert_version(onnx.load(path), OPSET))
        except Exception as error:  # protobuf, the converter and the file system differ in theirs
            raise Error(
                f"Cannot read {path} ({brief(error)}). Export it again at opset {OPSET}."
            ) from error
        for weight in [value for value in model.graph.inputs if value.is_initializer()]:
            model.graph.inputs.remove(weight)
        if len(model.graph.inputs) != 1 or len(model.graph.outputs) != 1:
            raise Error(f"{path} must have one input and one output. Export it again that way.")
        for node in model.graph:
            node.meta["module"] = _module_of(node)
        shape = [n if isinstance(n, int) else 0 for n in model.graph.inputs[0].shape or ()]
        return cls(simplified(model, [FILE_INPUT], [FILE_OUTPUT]), shape)

    @property
    def has_one_size(self) -> bool:
        return len(self.shape) > 1 and all(self.shape[-2:])

    def forward(self, x: Tensor) -> Tensor:
        fits = len(self.shape) == x.ndim and all(map(_allows, self.shape, x.shape))
        if not fits:
            raise ValueError(f"the file takes {self.shape}")
        return torch.tensor(self._session({FILE_INPUT: x.numpy()})[FILE_OUTPUT])


def _allows(stated: int, length: int) -> bool:
    return stated in (0, length)


def _module_of(node: ir.Node) -> str:
    """As PyTorch's exporter notes it."""
    scopes = [scope.split(":")[0] for scope in node.metadata_props.get("namespace", "").split("/")]
    return re.sub(r"^module(\.|$)", "", ["", *scopes][-2])


def is_of_one_size(network: nn.Module) -> bool:
    return isinstance(network, OnnxFile) and network.has_one_size
