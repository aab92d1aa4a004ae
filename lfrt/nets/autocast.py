"""Parts of a network that stay in FP32 while it trains in BF16."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def in_float32(x: torch.Tensor) -> AbstractContextManager[Any]:
    """Outside training it does nothing, since a trace would hide what an autocast block holds."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
