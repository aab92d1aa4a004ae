"""Timing of an engine, and of the PyTorch module that it replaces."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.errors import Error
from lfrt.core.limits import MAX_SIDE
from lfrt.core.paper_tiling import BORDER, STRIDE, run_paper_tiles
from lfrt.core.units import parse_pair
from lfrt.model import DENSE, Description
from lfrt.runtime.bundle.manifest import Manifest

if TYPE_CHECKING:
    from lfrt.export.frontend.sources import Source

RESULT_SIDE = 512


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

    from lfrt.export.checks.cases import with_images

    network = replace(source, device=beside if torch.cuda.is_available() else "cpu")
    description = source.description

    def run(views: NDArray[Any]) -> NDArray[Any]:
        return network.outputs(with_images(views, description))[DENSE]

    if description.preview or source.size:
        times = milliseconds(lambda: run(luma), 1)
        protocol = "whole frame"
    else:
        run(np.resize(luma, (*luma.shape[:2], STRIDE + 2 * BORDER, STRIDE + 2 * BORDER)))
        times = milliseconds(lambda: run_paper_tiles(network, luma, description.scale), 1)
        protocol = "paper's tiling"
    return {"device": network.device, "ms": float(np.median(times)), "protocol": protocol}


def frame_size(size: str | None, manifest: Manifest) -> tuple[int, int]:
    """(height, width), by default of a frame that the bundle takes and that makes 512x512."""
    usual = RESULT_SIDE // manifest.description.scale
    if not size:
        height, width = (
            manifest.size if manifest.size and not manifest.in_patches else (usual, usual)
        )
        return height, width
    width, height = parse_pair(size, "--size", "512x512")
    if max(width, height) > MAX_SIDE:
        raise Error(f"--size {size} is too large. Sides go up to {MAX_SIDE}.")
    return height, width


def noise_frame(
    description: Description, height: int, width: int
) -> tuple[NDArray[Any], dict[str, Any]]:
    """RGB bytes for each camera, and for any further image."""
    rng = np.random.default_rng(0)
    images = dict[str, Any]()
    for port in description.given_inputs:
        size = height * port.scale, width * port.scale
        is_map = port.colour == "map"
        images[port.name] = (
            rng.random(size, np.float32)
            if is_map
            else rng.integers(256, size=(*size, 3), dtype="u1")
        )
    return rng.integers(256, size=(*description.grid.cameras, height, width, 3), dtype="u1"), images
