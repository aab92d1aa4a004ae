"""The published test protocol: 128-pixel tiles at a stride of 64, each giving its centre.

It computes every pixel four times, and its result depends on the tile grid.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRIDE = 64
BORDER = 32


def run_paper_tiles(
    network: Callable[[NDArray[Any]], NDArray[Any]], views: NDArray[Any], scale: int = 1
) -> NDArray[Any]:
    """Apply `network` to (U, V, H, W[, C]) tile by tile. Its result may have any leading axes."""
    height, width = views.shape[2:4]
    channel = [(0, 0)] * (views.ndim - 4)
    mirrored = np.pad(views, [(0, 0), (0, 0), (BORDER,) * 2, (BORDER,) * 2, *channel], "symmetric")
    padded = np.pad(
        mirrored, [(0, 0), (0, 0), (0, -height % STRIDE), (0, -width % STRIDE), *channel]
    )
    rest: tuple[Any, ...] = (slice(None),) * len(channel)
    side = STRIDE + 2 * BORDER
    result = None
    for top in range(0, height, STRIDE):
        for left in range(0, width, STRIDE):
            tile = network(padded[:, :, top : top + side, left : left + side])
            if result is None:
                leading = tile.shape[: tile.ndim - 2 - len(channel)]
                shape = (*leading, height * scale, width * scale, *views.shape[4:])
                result = np.empty(shape, tile.dtype)
            rows, columns = min(STRIDE, height - top), min(STRIDE, width - left)
            source: list[Any] = [
                slice(BORDER * scale, (BORDER + n) * scale) for n in (rows, columns)
            ]
            target: list[Any] = [slice(n * scale, (n + STRIDE) * scale) for n in (top, left)]
            result[..., *target, *rest] = tile[..., *source, *rest]
    assert result is not None
    return result
