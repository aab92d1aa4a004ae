"""The rewritten network as one plain ONNX file, with references in Polygraphy's JSON format."""

import base64
import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lfrt.calibration.layers import Quantised
from lfrt.calibration.qdq import with_qdq
from lfrt.core.errors import Error
from lfrt.export.frontend.adapter import item_of
from lfrt.export.frontend.composing import in_own_layout
from lfrt.export.frontend.convert import TRACED_VIEWS
from lfrt.export.graph import Signature
from lfrt.export.planes import graph_inputs
from lfrt.export.precision.variants import Variants
from lfrt.model import POSITIONS
from lfrt.runtime.backends.portable import with_old_sampling

INPUT, OUTPUT = "input", "output"


def plain_paths(path: Path) -> list[Path]:
    return [path, path.with_suffix(".inputs.json"), path.with_suffix(".outputs.json")]


def plain_files(made: Variants, layers: Mapping[str, Quantised] | None) -> list[bytes]:
    """In the order of `plain_paths`.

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
                graph.inputs,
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
    model = graph.to_proto(signatures).SerializeToString()
    model = with_old_sampling(with_qdq(model, layers) if layers else model, valid=True)[0]
    iteration = {
        "outputs": {OUTPUT: {"values": _array(output), "polygraphy_class": "LazyArray"}},
        "runtime": None,
        "runner_name": "pytorch",
        "polygraphy_class": "IterationResult",
    }
    outputs = {"lst": [["pytorch", [iteration]]], "polygraphy_class": "RunResults"}
    return [
        model,
        *(
            json.dumps(each).encode()
            for each in ([{n: _array(a) for n, a in inputs.items()}], outputs)
        ),
    ]


def _array(array: NDArray[Any]) -> dict[str, str]:
    stream = io.BytesIO()
    np.save(stream, np.ascontiguousarray(array))
    return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}
