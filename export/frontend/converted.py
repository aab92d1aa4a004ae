"""A network as a graph, with the frame sizes for which that is known to be right."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from lfrt.core.aliases import Arrays
from lfrt.export.frontend.sources import Source
from lfrt.export.planes import blank_inputs, graph_inputs, graph_outputs
from lfrt.graphs.evaluation import Session, infer_shapes
from lfrt.graphs.graph import Values
from lfrt.model import VIEWS, Description
from lfrt.runtime.bundle.gates import TIED_FP32_DB


@dataclass(frozen=True)
class Converted:
    source: Source
    graph: ir.Graph
    rewrites: Counter[str]
    sizes: str | None = None  # the condition under which it is right
    in_patches: bool = False

    @property
    def description(self) -> Description:
        return self.source.description

    @property
    def fp32_floor(self) -> float | None:
        """An arg-max or a nearest pixel may go either way at a near-tie, so PSNR judges those."""
        has_ties = any(
            node.op_type in ("ArgMax", "ArgMin", "TopK")
            or (node.op_type, node.attributes.get_string("mode")) == ("GridSample", "nearest")
            for node in self.graph
        )
        return TIED_FP32_DB if has_ties else None

    def infer_shapes(
        self, height: int, width: int, wanted: int, *, only_shapes: bool = False
    ) -> Values:
        """Every tensor's shape, and the values of those that no pixel changes."""
        inputs = blank_inputs(self.description, self.source.size or (height, width), wanted)
        return infer_shapes(self.graph, inputs, only_shapes=only_shapes)

    @cached_property
    def _session(self) -> Session:
        return Session(self.graph)

    def run(self, inputs: Arrays, session: Session | None = None) -> Arrays:
        """`session` is for another form of the graph."""
        values = (session or self._session)(graph_inputs(inputs, self.description))
        return graph_outputs(values, self.description, inputs[VIEWS].shape[2:4])
