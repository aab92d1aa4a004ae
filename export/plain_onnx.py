"""The rewritten network as one plain ONNX file, with references in Polygraphy's JSON format."""

import base64
import io
import json
import math
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lfrt.calibration.layers import Quantised
from lfrt.calibration.qdq import with_qdq
from lfrt.core.aliases import Arrays
from lfrt.core.errors import Error
from lfrt.core.precisions import BF16, FP32, PRECISIONS
from lfrt.export.frontend.adapter import item_of
from lfrt.export.frontend.composing import TRACED_VIEWS, in_module_layout
from lfrt.export.frontend.sources import Source
from lfrt.export.planes import graph_inputs
from lfrt.export.precision.variants import Variants
from lfrt.graphs.evaluation import Session
from lfrt.graphs.graph import Graph, Signature, to_proto
from lfrt.model import POSITIONS
from lfrt.runtime.backends.onnxruntime import open_session
from lfrt.runtime.backends.portable import with_old_sampling

INPUT = "input"
OUTPUT = "output"
MIN_ERROR = 3e-5  # of the range
TOLERANCE_HEADROOM = 3  # each runner rounds in its own order


def plain_paths(path: Path) -> list[Path]:
    return [path, path.with_suffix(".inputs.json"), path.with_suffix(".outputs.json")]


def plain_files(
    variants: Variants, layers: Mapping[str, Quantised] | None
) -> tuple[list[bytes], float]:
    """In the order of `plain_paths`, and the tolerance that a runner of the file should meet.

    The file takes and returns FP32, in the module's own layout.
    """
    source = variants.source
    if source.description.inputs[1:]:
        raise Error(f"--onnx writes networks with one image input, and {source.name} has more.")
    manifest = variants.manifest
    floats = manifest.variant(PRECISIONS[manifest.precision or FP32.name], on_gpu=True).floats

    def as_plain(graph: Graph) -> Graph:
        return in_module_layout(graph, source.description, source.size, (INPUT, OUTPUT))

    inputs, output = _reference(variants)
    signatures = _signatures(source, inputs | {OUTPUT: output})
    model = to_proto(as_plain(variants.unsplit[floats]), signatures).SerializeToString()
    if layers:
        model = with_qdq(model, layers)
    model, _ = with_old_sampling(model, valid=True)

    errors = [MIN_ERROR * np.ptp(output)]
    if floats is not BF16:  # ONNX Runtime has none
        errors.append(np.abs(open_session(model).run(None, inputs)[0] - output).max())
    if rounded := variants.rounded.get(floats):  # a GPU rounds each layer, and a CPU may not
        errors.append(np.abs(Session(as_plain(rounded))(inputs)[OUTPUT] - output).max())
    tolerance = _rounded_up(TOLERANCE_HEADROOM * max(errors))
    return [model, *_polygraphy_files(inputs, output)], tolerance


def _reference(variants: Variants) -> tuple[Arrays, NDArray[Any]]:
    """The module's own inputs for the first stored frame, and its own result."""
    description = variants.source.description
    adapter = variants.source.adapter
    arrays = graph_inputs(variants.stored[0].reference.inputs, description, TRACED_VIEWS)
    planes, *positions = map(torch.tensor, arrays.values())
    with torch.no_grad():
        inputs = {INPUT: adapter.arguments(planes)[0].numpy()}
        result = item_of(adapter.call(planes, *positions), description.outputs[0].key)
    if positions:
        inputs[POSITIONS] = arrays[POSITIONS]
    return inputs, result.float().numpy()


def _signatures(source: Source, arrays: Arrays) -> dict[str, Signature]:
    """An axis gets a name in place of its length where it follows the frame or the positions."""
    description = source.description
    patterns = {
        INPUT: description.inputs[0].pattern,
        OUTPUT: description.outputs[0].pattern,
        POSITIONS: "v c",
    }
    signatures: dict[str, Signature] = {}
    for name, array in arrays.items():
        shape: list[int | str] = list(array.shape)
        for index, axis in enumerate(re.findall(r"\([^)]*\)|\S+", patterns[name])):
            follows_frame = not source.size and ("h" in axis or "w" in axis)
            follows_positions = index == 0 and name != INPUT and description.takes_positions
            if follows_frame or follows_positions:
                shape[index] = f"{name}_{index}"
        signatures[name] = np.float32, shape
    return signatures


def _polygraphy_files(inputs: Arrays, output: NDArray[Any]) -> list[bytes]:
    iteration = {
        "outputs": {OUTPUT: {"values": _array(output), "polygraphy_class": "LazyArray"}},
        "runtime": None,
        "runner_name": "pytorch",
        "polygraphy_class": "IterationResult",
    }
    input_file = [{name: _array(array) for name, array in inputs.items()}]
    output_file = {"lst": [["pytorch", [iteration]]], "polygraphy_class": "RunResults"}
    return [json.dumps(input_file).encode(), json.dumps(output_file).encode()]


def polygraphy_line(path: Path, tolerance: float) -> str:
    model, inputs, outputs = (shlex.quote(str(file)) for file in plain_paths(path))
    return (
        f"polygraphy run {model} --onnxrt --load-inputs {inputs} --load-outputs {outputs} "
        f"--atol {tolerance:g}"
    )


def _rounded_up(number: float) -> float:
    """To one digit."""
    unit = 10.0 ** math.floor(math.log10(max(number, 1e-9)))
    return math.ceil(number / unit) * unit


def _array(array: NDArray[Any]) -> dict[str, str]:
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(array))
    return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}
