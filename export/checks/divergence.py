"""The first layer at which an engine leaves its source."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from lfrt.core.precisions import Precision
from lfrt.export.checks.cases import generated_views, with_images
from lfrt.export.frontend.converted import Converted
from lfrt.export.planes import graph_inputs
from lfrt.graphs.evaluation import probe
from lfrt.graphs.graph import label_of, name_of
from lfrt.model import POSITIONS
from lfrt.runtime.bundle.folder import Bundle, write_bundle
from lfrt.runtime.bundle.manifest import Tensor
from lfrt.runtime.starting import start

SIZE = (24, 32)
TAP = "tap."
TO_ONE_PIXEL = 2**20  # a reduction that leaves one pixel of any frame


def first_divergence(
    bundle: Bundle, converted: Converted, backend: str, gpu: int | None, precision: Precision
) -> str:
    """The stages run on that very back end, with every convolution's result as one more output."""
    description = converted.description
    size = converted.source.size or tuple(map(description.padded, SIZE))
    views = with_images(generated_views(description, size), description)
    inputs = graph_inputs(views, description, 1)
    expected = {name_of(value): array for value, array in probe(converted.graph, inputs).items()}
    convolutions = [node for node in converted.graph if node.op_type == "Conv"]
    taps = {
        str(node.name): tensor
        for node in convolutions
        if (tensor := _as_stage_tensor(expected[name_of(node.outputs[0])].shape, size))
    }
    variant = bundle.manifest.variant(precision, gpu is not None)
    with tempfile.TemporaryDirectory() as folder:
        tapped = _with_taps(bundle, variant.name, taps, Path(folder))
        with start(tapped, backend, gpu, precision.name, checked=False) as engine:
            engine.raw(views, 0, inputs[POSITIONS].tolist() if POSITIONS in inputs else None)
            found = engine.inner_tensors()

    for node in convolutions:
        name = name_of(node.outputs[0])
        if TAP + name in found:
            difference = np.linalg.norm(found[TAP + name] - expected[name])
            error = difference / (np.linalg.norm(expected[name]) + 1e-12)
            if not error <= precision.layer_error:
                return (
                    f"It first leaves the source at {label_of(node)}, by {error:.1e} of that "
                    "layer's values."
                )
    if not any(name.startswith(TAP) for name in found):
        return "The source has other layers than the bundle."
    return "No single convolution strays by more than rounding."


def _with_taps(bundle: Bundle, variant: str, taps: Mapping[str, Tensor], folder: Path) -> Bundle:
    """A copy whose stages also return the results of the nodes that `taps` names."""
    manifest = bundle.manifest
    tensors = dict(manifest.tensors)
    files = {}
    stages = []
    for index, data in enumerate(bundle.stages(variant)):
        stage = manifest.stages[index]
        model = onnx.load_model_from_string(data)
        outputs = list(stage.outputs)
        for node in list(model.graph.node):
            tap = TAP + node.name.rpartition(":")[2]
            if node.name not in taps or stage.per_view_tensors or tap in tensors:
                continue
            cast = helper.make_node("Cast", node.output, [tap], to=TensorProto.FLOAT)
            model.graph.node.append(cast)
            model.graph.output.append(helper.make_tensor_value_info(tap, TensorProto.FLOAT, None))
            tensors[tap] = taps[node.name]
            outputs.append(tap)
        files[manifest.stage_file(variant, index)] = model.SerializeToString()
        stages.append(replace(stage, outputs=outputs, reach=None))
    return write_bundle(folder, replace(manifest, stages=stages, tensors=tensors, others=[]), files)


def _as_stage_tensor(shape: tuple[int, ...], size: tuple[int, ...]) -> Tensor | None:
    """None unless it is the frame at some reduction, or a single pixel."""
    if len(shape) != 4:
        return None
    batch, channels, rows, columns = shape
    height, width = size
    if rows == 1:
        return Tensor("planar", batch, channels, TO_ONE_PIXEL)
    if height % rows or rows * width != columns * height:
        return None
    return Tensor("planar", batch, channels, height // rows)
