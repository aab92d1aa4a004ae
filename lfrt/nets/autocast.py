"""Training in BF16, and the parts of a network that stay in FP32 meanwhile."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def in_bfloat16(device: torch.device, wanted: bool) -> AbstractContextManager[Any]:
    """Only where the device has BF16 instructions. Emulated, it is far slower than FP32."""
    native = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device.type == "cuda"
        else torch.cpu._is_avx512_bf16_supported()
    )
    return torch.autocast(device.type, torch.bfloat16, wanted and native)


def in_float32(x: torch.Tensor) -> AbstractContextManager[Any]:
    """Outside training it does nothing, since a trace would hide what an autocast block holds."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
