"""A module's plain ONNX export on the numba back end's kernels, without a bundle around it."""

import io
import warnings
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import torch

from lfrt.graphs.graph import OPSET
from lfrt.runtime.backends.numba.lowering import lowered
from lfrt.runtime.backends.numba.memory import aligned_zeros
from lfrt.runtime.backends.numba.steps import Machine
from lfrt.runtime.backends.numba.workers import Workers
from lfrt.runtime.backends.onnxruntime import open_session


def exported(module, x):
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(module, (x,), stream, opset_version=OPSET, dynamo=False, **names)
    return stream.getvalue()


def graph_of(model):
    return ir.from_proto(onnx.load_model_from_string(model)).graph


def _library(piece, arrays):
    session = open_session(piece.model)

    def run():
        results = session.run(None, {port.name: arrays[port.name] for port in session.get_inputs()})
        for port, result in zip(session.get_outputs(), results, strict=True):
            arrays[port.name][...] = result

    return run


def run_on_kernels(model, x, shape, narrow=None):
    """The arena and the result begin as NaNs, so that a read of unwritten memory shows."""
    y = np.full(shape, np.nan, np.float32)
    plan = lowered(graph_of(model), narrow or {}, {"x": x.numpy(), "y": y})
    arena = aligned_zeros(plan.lay_out(), np.uint8)
    arena[:] = 255
    plan.memory.settle_in(arena)
    workers = Workers()
    for runner in [step.bound(Machine(plan.memory, workers, _library)) for step in plan.steps]:
        runner()
    workers.close()
    return SimpleNamespace(result=y, steps=[str(step) for step in plan.steps], arena=arena.size)


def noise(*shape, scale=1):
    """Made in NumPy, so that a trace takes it as a constant."""
    shape = [int(length) for length in shape]
    return torch.from_numpy(scale * np.random.default_rng(shape).standard_normal(shape, "f4"))


def compared(module, x, tolerance=2e-5, narrow=None):
    with torch.no_grad():
        expected = module(x).numpy()
    made = run_on_kernels(exported(module, x), x, expected.shape, narrow)
    assert np.abs(made.result - expected).max() <= tolerance * np.abs(expected).max(), made.steps
    return made
