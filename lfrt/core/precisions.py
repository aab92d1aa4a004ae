"""The precisions in which a bundle may hold its stages, and all that differs between them."""

from dataclasses import dataclass
from typing import NamedTuple


class Gate(NamedTuple):
    loss_db: float  # against ground truth
    fidelity_db: float  # against PyTorch, where there is no ground truth


@dataclass(frozen=True)
class Precision:
    name: str  # as users and bundles write it
    gate: Gate | None  # FP32 has none, and is judged by its largest error
    layer_error: float  # a layer's relative RMS error that rounding alone does not explain
    float_type: str = "float32"  # of the learned features, by NumPy's and PyTorch's name
    is_quantised: bool = False  # its convolutions take integers
    can_overflow: bool = False  # on values that real networks reach
    holds_pixels: bool = True  # it has enough bits for a pixel's value
    # The features between stages have its type too. Otherwise they are float32.
    is_narrow_between_stages: bool = False

    @property
    def is_narrow_float(self) -> bool:
        return self.float_type != "float32"

    def __str__(self) -> str:
        return self.name


FP32 = Precision("fp32", None, layer_error=1e-4)
FP16 = Precision(
    "fp16",
    Gate(loss_db=0.02, fidelity_db=63),
    layer_error=1e-2,
    float_type="float16",
    can_overflow=True,
    is_narrow_between_stages=True,
)
# NumPy has no such type, so the runtime's buffers cannot hold it.
BF16 = Precision(
    "bf16",
    Gate(loss_db=0.02, fidelity_db=63),
    layer_error=8e-2,
    float_type="bfloat16",
    holds_pixels=False,
)
INT8 = Precision("int8", Gate(loss_db=0.1, fidelity_db=56), layer_error=0.25, is_quantised=True)

PRECISIONS = {precision.name: precision for precision in (FP32, FP16, BF16, INT8)}
# Those that are worth running on a GPU, from the fastest. INT8 is only ever chosen by name.
GPU_PRECISIONS = (FP16, BF16, FP32)
