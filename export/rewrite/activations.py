"""A PReLU with one slope becomes a LeakyRelu, which every back end fuses into its convolution."""

import numpy as np

from lfrt.export.rewrite.program import Pointwise, Program

RULE = "one-slope PReLU → LeakyRelu"


def simplify_activations(program: Program) -> None:
    for layer in program.layers:
        if isinstance(layer, Pointwise) and layer.operator == "PRelu":
            data, slopes = layer.operands
            if slopes is not None and slopes.dtype.kind == "f" and np.ptp(slopes) == 0:
                layer.operator = "LeakyRelu"
                layer.operands = [data]
                layer.attributes = {"alpha": float(slopes[0])}
                program.fired[RULE] += 1
