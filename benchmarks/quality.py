"""A model on dense scenes: Y PSNR, chroma PSNR, and what each reduced precision loses.

FP16 is simulated with every layer rounded, since a CPU would compute it in FP32.
"""

import argparse
from pathlib import Path

import numpy as np

import lfrt
from lfrt.catalogue import Spec, open_source
from lfrt.core.colour import RGB_TO_YCBCR, to_unit
from lfrt.core.crops import luma_of, truth_of
from lfrt.core.grid import CORNERS_OF_7X7
from lfrt.core.io.files import open_views
from lfrt.core.metrics import mean_psnr
from lfrt.core.precisions import FP16
from lfrt.export.checks.cases import luma_in
from lfrt.export.frontend.convert import convert
from lfrt.export.precision.half import narrowing
from lfrt.graphs.evaluation import Session
from lfrt.runtime.bundle.folder import open_bundle

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a shipped name")
parser.add_argument("scenes", nargs="+", type=Path)
parser.add_argument("--int8", help="an INT8 bundle of the same model")
parser.add_argument("--fp16", action="store_true", help="simulate FP16 too, which is slow")
options = parser.parse_args()
exact, reduced = lfrt.load(options.model, precision="fp32"), {}
if options.fp16:
    [converted] = convert(open_source(Spec(options.model)))
    choice = narrowing(converted.graph, *(converted.infer_shapes(n, n, 2) for n in (16, 64)), FP16)
    rounded = Session(choice.simulated(converted.graph))
    reduced["fp16"] = lambda views: luma_in(converted.run({"views": views}, rounded)["dense"])
if "bf16" in open_bundle(options.model).manifest.precisions:
    reduced["bf16"] = lfrt.load(options.model, precision="bf16")
if options.int8:
    reduced["int8"] = lfrt.load(options.int8)


def chroma_psnr(result, truth):
    planes = [
        (to_unit(result) @ row + 0.5, to_unit(truth) @ row + 0.5)
        for row in np.float32(RGB_TO_YCBCR[1:])
    ]
    return " ".join(f"{mean_psnr(*pair, CORNERS_OF_7X7):.2f}" for pair in planes)


for path in options.scenes:
    colour = truth_of(open_views(path), (7, 7))
    truth, cameras = luma_of(colour), colour[::6, ::6]
    score = mean_psnr(exact(truth[::6, ::6]), truth, CORNERS_OF_7X7)
    lost = {
        name: score - mean_psnr(run(truth[::6, ::6]), truth, CORNERS_OF_7X7)
        for name, run in reduced.items()
    }
    print(
        f"{path.name:10} Y {score:.2f}  Cb Cr {chroma_psnr(exact(to_unit(cameras)), colour)}",
        f" blended {chroma_psnr(CORNERS_OF_7X7.blend(to_unit(cameras)), colour)}  lost:",
        *(f"{name} {loss:.4f}" for name, loss in lost.items()),
        flush=True,
    )
