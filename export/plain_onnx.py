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
from lfrt.core.errors import Error
from lfrt.export.evaluation import Session
from lfrt.export.frontend.adapter import item_of
from lfrt.export.frontend.composing import TRACED_VIEWS, in_own_layout
from lfrt.export.graph import Signature, names_of, to_proto
from lfrt.export.planes import graph_inputs
from lfrt.export.precision.variants import Variants
from lfrt.model import POSITIONS
from lfrt.runtime.backends.onnxruntime import open_session
from lfrt.runtime.backends.portable import with_old_sampling

INPUT, OUTPUT = "input", "output"
LEAST_ERROR = 3e-5  # of the range
TOLERANCE_HEADROOM = 3  # each runner rounds in its own order


def plain_paths(path: Path) -> list[Path]:
    return [path, path.with_suffix(".inputs.json"), path.with_suffix(".outputs.json")]


def plain_files(
    made: Variants, layers: Mapping[str, Quantised] | None
) -> tuple[list[bytes], float]:
    """In the order of `plain_paths`, and the tolerance that a runner of the file should meet.

    The file takes and returns FP32, in the module's own layout.
    """
    source, description = made.source, made.source.description
    if description.inputs[1:]:
        raise Error(f"--onnx writes networks with one image input, and {source.name} has more.")
    given, result = description.inputs[0], description.outputs[0]
    around = made.manifest.precisions[-2] if layers else made.manifest.precision or "fp32"
    extra = [POSITIONS] * description.takes_positions
    graph = in_own_layout(made.whole[around], description, source.size, (INPUT, OUTPUT))

    planes, *positions = map(
        torch.tensor,
        graph_inputs(made.stored[0].reference.inputs, description, TRACED_VIEWS).values(),
    )
    with torch.no_grad():
        inputs = dict(
            zip(
                names_of(graph.inputs),
                (t.numpy() for t in (*source.adapter.arguments(planes), *positions)),
                strict=True,
            )
        )
        output = item_of(source.adapter.call(planes, *positions), result.key).float().numpy()

    def signature(name: str, array: NDArray[Any], pattern: str) -> Signature:
        axes = re.findall(r"\([^)]*\)|\S+", pattern)
        varies = [not source.size and ("h" in axis or "w" in axis) for axis in axes]
        varies[0] |= name == POSITIONS or (name == OUTPUT and description.takes_positions)
        return np.float32, [
            f"{name}_{i}" if v else n
            for i, (v, n) in enumerate(zip(varies, array.shape, strict=True))
        ]

    signatures = {
        INPUT: signature(INPUT, inputs[INPUT], given.pattern),
        OUTPUT: signature(OUTPUT, output, result.pattern),
    }
    signatures |= {name: signature(name, inputs[name], "v c") for name in extra}
    model = to_proto(graph, signatures).SerializeToString()
    model = with_old_sampling(with_qdq(model, layers) if layers else model, valid=True)[0]
    iteration = {
        "outputs": {OUTPUT: {"values": _array(output), "polygraphy_class": "LazyArray"}},
        "runtime": None,
        "runner_name": "pytorch",
        "polygraphy_class": "IterationResult",
    }
    outputs = {"lst": [["pytorch", [iteration]]], "polygraphy_class": "RunResults"}
    references = [{name: _array(array) for name, array in inputs.items()}], outputs
    files = [model, *(json.dumps(each).encode() for each in references)]
    errors = [LEAST_ERROR * np.ptp(output)]
    if around != "bf16":  # ONNX Runtime has none
        errors.append(np.abs(open_session(model).run(None, inputs)[0] - output).max())
    if rounded := made.rounded.get(around):  # a GPU rounds each layer, and a CPU may not
        simulated = in_own_layout(rounded, description, source.size, (INPUT, OUTPUT))
        errors.append(np.abs(Session(simulated)(inputs)[OUTPUT] - output).max())
    return files, _rounded_up(TOLERANCE_HEADROOM * max(errors))


def polygraphy_line(path: Path, tolerance: float) -> str:
    model, inputs, outputs = (shlex.quote(str(each)) for each in plain_paths(path))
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
