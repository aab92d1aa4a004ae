"""Our INT8 beside ONNX Runtime's stock quantiser and, if it is installed, NVIDIA ModelOpt.

The peers get the same rewritten graph and the same calibration crops, and their own defaults.
Each result is timed as one graph on both CPU runtimes, and the faster time is shown.
"""

import argparse
import tempfile
import timeit
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static

from lfrt.calibration.qdq import with_qdq
from lfrt.catalogue import Spec, open_source
from lfrt.core.crops import luma_of, truth_of
from lfrt.core.io.files import open_views
from lfrt.core.metrics import mean_psnr
from lfrt.export.build import Options, build_source
from lfrt.export.checks.cases import luma_in
from lfrt.export.checks.scenes import Scenes
from lfrt.export.frontend.convert import convert
from lfrt.export.planes import graph_inputs, graph_outputs
from lfrt.graphs.graph import part, to_proto
from lfrt.model import DENSE, POSITIONS, VIEWS
from lfrt.runtime.backends.onnxruntime import open_session
from lfrt.runtime.backends.openvino import import_openvino, read_model

VIEWS_AT_ONCE = 7


class Reader(CalibrationDataReader):
    def __init__(self, frames):
        self.frames = frames
        self.rewind()

    def rewind(self):
        self.remaining = iter(self.frames)

    def get_first(self):
        return self.frames[0]

    def get_next(self):
        return next(self.remaining, None)


def peers(model, frames, folder):
    source, target = str(folder / "float.onnx"), str(folder / "peer.onnx")
    onnx.save(model, source)
    quantize_static(source, target, Reader(frames))
    yield "ONNX Runtime's quantiser", Path(target).read_bytes()
    if find_spec("modelopt"):
        from modelopt.onnx.quantization import quantize

        quantize(
            source,
            calibration_data_reader=Reader(frames),
            output_path=target,
            calibration_eps=["cpu"],
        )
        yield "ModelOpt", Path(target).read_bytes()


def on_openvino(model, inputs):
    core = import_openvino().Core()
    network = read_model(core, model)
    network.reshape({name: list(array.shape) for name, array in inputs.items()})
    return core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


def in_parts(inputs):
    if POSITIONS not in inputs:
        return [inputs]
    return [{**inputs, POSITIONS: part} for part in inputs[POSITIONS].reshape(-1, VIEWS_AT_ONCE, 2)]


def score(model, truth, geometry):
    parts = in_parts(graph_inputs({VIEWS: truth[::6, ::6]}, geometry))
    run = on_openvino(model, parts[0])
    planes = np.concatenate([run(part)[DENSE] for part in parts])
    return mean_psnr(
        luma_in(
            graph_outputs(
                {DENSE: planes},
                replace(geometry, outputs=geometry.outputs[:1], watches=()),
                truth.shape[2:],
            )[DENSE]
        ),
        truth,
        geometry.grid,
    )


def seconds(model, inputs):
    calls = (
        partial(on_openvino(model, inputs), inputs),
        partial(open_session(model).run, None, inputs),
    )
    return min(min(timeit.repeat(call, number=1, repeat=4)) for call in calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("scenes", nargs="+", type=Path, help="dense light fields to score on")
    parser.add_argument("--calibration", nargs="*", type=Path, default=[])
    options = parser.parse_args()
    [converted] = convert(open_source(Spec(options.model)))
    geometry, graph = converted.description, part(converted.graph, converted.graph.outputs[:1])
    crops = Scenes.found_in(converted.source, options.calibration, 0).split()[0].crops(24)
    frames = [graph_inputs(case.reference.inputs, geometry, 6) for case in crops]
    shapes = {"views": [4, geometry.planes, "h", "w"], POSITIONS: ["v", 2], DENSE: list("ncyx")}
    model = to_proto(graph, {name: (np.float32, shape) for name, shape in shapes.items()})
    with tempfile.TemporaryDirectory() as folder:
        ours = build_source(
            converted.source, Path(folder, "b"), Options("int8", options.calibration)
        ).calibration
        models = {"FP32": model.SerializeToString()}
        models[f"lfrt, {ours.share:.0%} in INT8"] = with_qdq(models["FP32"], ours.layers)
        models.update(peers(model, frames, Path(folder)))
    truths = [luma_of(truth_of(open_views(path), (7, 7))) for path in options.scenes]
    timed = in_parts(graph_inputs({VIEWS: truths[0][::6, ::6, :250, :250]}, geometry))[0]
    print("dB lost on", *(path.name for path in options.scenes))
    scores = {
        name: np.array([score(m, truth, geometry) for truth in truths])
        for name, m in models.items()
    }
    times = {name: seconds(m, timed) for name, m in models.items()}
    for name in models:
        lost = np.round(scores["FP32"] - scores[name], 3).tolist()
        print(f"{name:26} {lost}  {times['FP32'] / times[name]:.2f}x the speed of FP32")


if __name__ == "__main__":
    main()
