"""What the back end tells the planner about its memory."""

from collections.abc import Mapping

import onnx_ir as ir

from lfrt.graphs.evaluation import blank, infer_shapes
from lfrt.graphs.graph import dependants, names_of
from lfrt.model import VIEWS
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.tiling.planner import MemoryUse

# Winograd's algorithms have four times as many weights as a 3x3 filter, and a few have more.
WEIGHT_GROWTH = 5.5
RESERVED_BYTES = 400_000_000  # for Python, Numba's compiler and both libraries
SLACK = 1.5
SLACK_WITH_ATTENTION = 2.25  # its largest tensors lie in a library's memory, beside the arena
OPENVINO_SHARE = 0.5  # of the arena's size, which its pieces may take besides


def memory_use_of(bundle: Bundle, stages: Mapping[int, ir.Graph], model_bytes: int) -> MemoryUse:
    operators = {node.op_type for graph in stages.values() for node in graph}
    slack = SLACK_WITH_ATTENTION if "Softmax" in operators else SLACK
    if "GridSample" in operators:
        slack += _share_of_grids(bundle, stages)
    return MemoryUse(slack, fixed=int(WEIGHT_GROWTH * model_bytes), reserved=RESERVED_BYTES)


def _share_of_grids(bundle: Bundle, stages: Mapping[int, ir.Graph]) -> float:
    """What follows from the size alone is worked out once and kept, as a sampling grid is. This is
    its memory over that of the live tensors, at a reference's size."""
    manifest = bundle.manifest
    sizes = (reference.inputs[VIEWS].shape[2:4] for reference in bundle.references())
    height, width = manifest.size or map(manifest.description.padded, max(sizes, key=min))
    kept = 0
    for index, graph in stages.items():
        sources = manifest.stages[index].whole_frame_tensors
        inputs = {
            name: blank(manifest.tensors[sources.get(name, name)].shape(1, (height, width)))
            for name in names_of(graph.inputs)
        }
        values = infer_shapes(graph, inputs)
        from_size = dependants(graph, through_shapes=True) - dependants(graph)
        kept += sum(values[value].nbytes for value in from_size)
    return kept / (4 * max(stage.peak_values(height, width) for stage in manifest.stages))
