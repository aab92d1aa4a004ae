"""The first layer at which an engine leaves its source."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from lfrt.export.checks.cases import generated_views, with_images
from lfrt.export.evaluation import probe
from lfrt.export.frontend.converted import Converted
from lfrt.export.graph import label_of, name_of
from lfrt.export.planes import graph_inputs
from lfrt.model import POSITIONS
from lfrt.runtime.bundle.folder import Bundle, write_bundle
from lfrt.runtime.bundle.manifest import Tensor
from lfrt.runtime.starting import start

SIZE = (24, 32)
# Relative RMS errors that rounding alone does not explain.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2, "int8": 0.25}
TAP = "tap."


def first_divergence(
    bundle: Bundle, converted: Converted, backend: str, gpu: int | None, precision: str
) -> str:
    """The stages run on that very back end, with every convolution's result as one more output."""
    description, manifest = converted.description, bundle.manifest
    size = converted.source.size or tuple(map(description.padded, SIZE))
    views = with_images(generated_views(description, size), description)
    inputs = graph_inputs(views, description, 1)
    expected = {name_of(value): array for value, array in probe(converted.graph, inputs).items()}
    convolutions = [node for node in converted.graph if node.op_type == "Conv"]
    layers = {name_of(node.outputs[0]): label_of(node) for node in convolutions}
    node_names = {node.name for node in convolutions}
    variant = manifest.variant(precision, gpu is not None)
    files, stages, tensors = {}, [], dict(manifest.tensors)
    for index, (data, stage) in enumerate(
        zip(bundle.stages(variant), manifest.stages, strict=True)
    ):
        model, taps = onnx.load_model_from_string(data), []
        for node in list(model.graph.node):
            name = node.name.rpartition(":")[2]
            tensor = (
                _described(expected[name].shape, size)
                if node.name in node_names and not stage.each
                else None
            )
            if tensor and TAP + name not in tensors:
                model.graph.node.append(
                    helper.make_node("Cast", node.output, [TAP + name], to=TensorProto.FLOAT)
                )
                model.graph.output.append(
                    helper.make_tensor_value_info(TAP + name, TensorProto.FLOAT, None)
                )
                tensors[TAP + name] = tensor
                taps.append(TAP + name)
        files[manifest.stage_file(variant, index)] = model.SerializeToString()
        stages.append(replace(stage, outputs=[*stage.outputs, *taps], reach=None))
    with tempfile.TemporaryDirectory() as folder:
        tapped = write_bundle(
            Path(folder), replace(manifest, stages=stages, tensors=tensors, others=[]), files
        )
        with start(tapped, backend, gpu, precision, checked=False) as engine:
            engine.raw(views, 0, inputs[POSITIONS].tolist() if POSITIONS in inputs else None)
            found = engine.inner_tensors()
    for name, layer in layers.items():
        if TAP + name in found:
            error = np.linalg.norm(found[TAP + name] - expected[name]) / (
                np.linalg.norm(expected[name]) + 1e-12
            )
            if not error <= TOLERANCES[precision]:
                return (
                    f"It first leaves the source at {layer}, by {error:.1e} of that layer's values."
                )
    if not any(name.startswith(TAP) for name in found):
        return "The source has other layers than the bundle."
    return "No single convolution strays by more than rounding."


def _described(shape: tuple[int, ...], size: tuple[int, ...]) -> Tensor | None:
    height = size[0]
    if (
        len(shape) != 4
        or height % shape[2]
        or shape[2] * size[1] not in (shape[3] * size[0], size[1])
    ):
        return None
    return Tensor("planar", shape[0], shape[1], height // shape[2] if shape[2] > 1 else 2**20)
