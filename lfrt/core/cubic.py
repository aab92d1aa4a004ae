"""Keys's cubic kernel, which every bicubic resize in lfrt uses.

It is plain arithmetic, so it takes a number, an array or a tensor, and `kernels.translation`
turns it into CUDA C.
"""

from typing import Any, TypeVar

Number = TypeVar("Number", bound=Any)

MATLAB_SHARPNESS = -0.5  # also that of PyTorch when it antialiases
TORCH_SHARPNESS = -0.75


def cubic_weight(distance: Number, sharpness: float) -> Number:
    t = abs(distance)
    near = ((sharpness + 2.0) * t - sharpness - 3.0) * t * t + 1.0
    far = sharpness * (((t - 5.0) * t + 8.0) * t - 4.0)
    weight: Number = near * (t <= 1.0) + far * (t > 1.0) * (t < 2.0)
    return weight


def matlab_weight(distance: Number) -> Number:
    return cubic_weight(distance, MATLAB_SHARPNESS)
