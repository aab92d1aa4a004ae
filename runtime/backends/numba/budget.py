"""What the back end tells the planner about its memory."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from lfrt.core import cache
from lfrt.core.aliases import Arrays, Size
from lfrt.core.version import VERSION
from lfrt.graphs.graph import names_of
from lfrt.model import VIEWS
from lfrt.runtime.backends.numba.steps import LibraryPiece
from lfrt.runtime.backends.numba.tensors import Tensors
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.tiling.planner import MemoryUse

# Winograd's algorithms have four times as many weights as a 3x3 filter, and a few have more.
WEIGHT_GROWTH = 5.5
RESERVED_BYTES = 400_000_000  # for Python, Numba's compiler and both libraries
SLACK = 1.5
SLACK_WITH_ATTENTION = 2.25  # its largest tensors lie in a library's memory, beside the arena
OPENVINO_SHARE = 0.5  # of the arena's size, which its pieces may take besides
PIECE_COPIES = 3  # of a piece's largest tensor, which the libraries hold
MEASURED_SIZE = (256, 256)
MEASURED_MARGIN = 1.15

Lower = Callable[[int, Arrays], Tensors]  # a stage, by its number in the bundle


def memory_use_of(
    bundle: Bundle, stages: Mapping[int, ir.Graph], model_bytes: int, lower: Lower
) -> MemoryUse:
    operators = {node.op_type for graph in stages.values() for node in graph}
    slack = SLACK_WITH_ATTENTION if "Softmax" in operators else SLACK
    if "GridSample" in operators:
        # A sampling grid may never exist, or be kept for good, so no one number suits them all.
        key = {"files": bundle.manifest.files, "stages": list(stages), "lfrt": VERSION}
        found = cache.cached(key, ".slack", lambda: b"%f" % _measured_slack(bundle, stages, lower))
        slack = float(found)
    return MemoryUse(slack, fixed=int(WEIGHT_GROWTH * model_bytes), reserved=RESERVED_BYTES)


def _measured_slack(bundle: Bundle, stages: Mapping[int, ir.Graph], lower: Lower) -> float:
    """The stages are laid out at one size, and not run."""
    manifest = bundle.manifest
    size = _size_to_measure(bundle)
    needs = {}
    for index, graph in stages.items():
        sources = manifest.stages[index].whole_frame_tensors
        arrays = {
            name: np.zeros(manifest.tensors[sources.get(name, name)].shape(1, size), np.float32)
            for name in names_of([*graph.inputs, *graph.outputs])
        }
        needs[index] = _bytes_of(lower(index, arrays))
    # As tiles shrink, the stages that take the whole frame come to decide the peak.
    whole = [index for index in stages if manifest.takes_whole_frame(index)]
    ratios = []
    for group in filter(None, (list(stages), whole)):
        shared = max(needs[index][0] for index in group)
        kept = sum(needs[index][1] for index in group)
        live = 4 * max(manifest.stages[index].peak_values(*size) for index in group)
        ratios.append((shared + kept) / live)
    return MEASURED_MARGIN * max(ratios)


def _size_to_measure(bundle: Bundle) -> Size:
    manifest = bundle.manifest
    sizes = [reference.inputs[VIEWS].shape[2:4] for reference in bundle.references()]
    usual = MEASURED_SIZE if manifest.takes(*MEASURED_SIZE) else max(sizes, key=min)
    height, width = manifest.size or map(manifest.description.padded, usual)
    return height, width


def _bytes_of(stage: Tensors) -> tuple[int, int]:
    """Those in the arena, which all stages share, and those that this one keeps beside it."""
    pieces = [step.inner_bytes for step in stage.steps if isinstance(step, LibraryPiece)]
    constants = sum(buffer.size for buffer in stage.memory.buffers if buffer.is_constant)
    return stage.lay_out(), constants + PIECE_COPIES * max(pieces, default=0)
