"""The tape beside PyTorch's `make_fx`, both on fake tensors and with symbolic sides.

python -m benchmarks.tracing model/ASR/DistgASR.py:get_model --views 2:7
"""

import argparse
import time

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lfrt.catalogue import Spec, open_source
from lfrt.core.errors import brief
from lfrt.core.units import parse_views
from lfrt.export.frontend.hints import Hints
from lfrt.export.frontend.tracing.sides import Side
from lfrt.export.frontend.tracing.trace import trace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+")
parser.add_argument("--views", type=parse_views)
parser.add_argument("--scale", type=int)
options = parser.parse_args()
SIZE = (11, 13)


def with_the_tape(source, leading):
    made = trace(
        source.adapter, source.network, [[*leading, *map(Side, ("height", "width"), SIZE)]]
    )
    return not made.sides.pinned()


def with_make_fx(source, leading):
    # A graph for ONNX can have no writes in place, and the tape leaves none.
    function = torch.func.functionalize(source.adapter)
    with torch.no_grad():
        traced = make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(
            torch.empty(*leading, *SIZE)
        )
    sides = traced.graph.find_nodes(op="placeholder")[0].meta["val"].shape[2:]
    return all(isinstance(side, torch.SymInt) and side.node.expr.free_symbols for side in sides)


trace(torch.relu, torch.nn.Module(), [[Side("width", 9)]])  # so that neither pays for imports
make_fx(lambda x: x.relu(), tracing_mode="symbolic")(torch.empty(9))
for model in options.models:
    hints = Hints(views=options.views, scale=options.scale)
    source = open_source(Spec(model, hints=hints, random_weights=True))
    leading = source.description.cameras, source.description.planes
    for tracer in (with_the_tape, with_make_fx):
        started = time.process_time()
        try:
            outcome = "any size" if tracer(source, leading) else "one size"
        except Exception as error:
            outcome = f"fails ({brief(error, 70)})"
        print(f"{model} {tracer.__name__}: {time.process_time() - started:.1f} s, {outcome}")
