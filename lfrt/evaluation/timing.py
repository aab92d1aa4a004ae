"""Timing of an engine, and of the PyTorch module that it replaces."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.paper_tiling import BORDER, STRIDE, run_paper_tiles

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source


def milliseconds(call: Callable[[], object], seconds: float, least: int = 1) -> list[float]:
    """Time `call` at least `least` times, and on until `seconds` have passed."""
    times: list[float] = []
    while len(times) < least or sum(times) < 1000 * seconds:
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    return times


def paper_protocol(source: "Source", luma: NDArray[Any], beside: str) -> dict[str, Any]:
    """The literal module in eager FP32 with the paper's tiling, after one tile to warm it up.

    The 4x pipeline's paper has no tiling, so that runs whole. It runs on the engine's device,
    `beside`, if PyTorch can.
    """
    import torch

    from lfrt.export.frontend.module_layout import PLANES

    on_gpu = torch.cuda.is_available() and isinstance(source.network, torch.nn.Module)
    network = replace(source, device=beside.split()[0] if on_gpu else "cpu")
    if source.geometry.layout == PLANES:
        network(luma[:, :, :8, :8])
        times = milliseconds(lambda: network(luma), 1)
        return {"device": network.device, "ms": float(np.median(times)), "protocol": "whole frame"}
    side = STRIDE + 2 * BORDER
    network(np.resize(luma, (*luma.shape[:2], side, side)))
    times = milliseconds(lambda: run_paper_tiles(network, luma, source.geometry.scale), 1)
    return {"device": network.device, "ms": float(np.median(times)), "protocol": "paper's tiling"}
