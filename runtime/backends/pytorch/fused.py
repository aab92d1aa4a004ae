"""The fused kernels as operators: their weights packed, and their launches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from lfrt.kernels import triton_kernels

VIEWS = 4
MAX_CHANNELS = 128  # wider ones do not fit in registers
TILE_COLUMNS = 32
PROGRAMS_PER_SM = 2


class Tuning(NamedTuple):
    pixels: int  # in one matrix product
    warps: int
    tile_rows: int


TUNINGS = (Tuning(64, 4, 16), Tuning(128, 8, 16), Tuning(64, 8, 32))


def padded_width(channels: int) -> int:
    """Tensor cores take sides of 16 or more, and Triton takes powers of two."""
    return max(16, int(triton.next_power_of_2(channels)))


def pack_blocks(blocks: Tensor) -> Tensor:
    """(..., outputs, inputs) as the kernels read them."""
    extra = padded_width(blocks.shape[-1]) - blocks.shape[-1]
    return functional.pad(blocks.transpose(-1, -2), (0, extra, 0, extra)).contiguous()


def pack_rows(rows: Sequence[Tensor], channels: int) -> Tensor:
    flat = torch.cat(list(rows)).float().view(-1, channels)
    return functional.pad(flat, (0, padded_width(channels) - channels))


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def view_chain(x: Tensor, *packed: Tensor, channels: int, tuning: Tuning) -> Tensor:
    """Four views, side by side or as a batch, to (4, C, H, W)."""
    source = _channels_last(x.reshape(VIEWS, channels, *x.shape[2:]))
    target, pixels = torch.empty_like(source), x.shape[2] * x.shape[3]
    triton_kernels.view_chain[(triton.cdiv(pixels, tuning.pixels),)](
        source, *packed, target, pixels,
        LAYERS=len(packed[2]), C=channels, WIDTH=padded_width(channels), BLOCK=tuning.pixels,
        num_warps=tuning.warps, num_stages=1,
    )  # fmt: skip
    return target.permute(0, 3, 1, 2)


def conv_pair(
    x: Tensor,
    weights: Tensor,
    biases: Tensor,
    residual: Tensor | None,
    share: Tensor | None,
    *,
    slope: float,
    tuning: Tuning,
) -> list[Tensor]:
    """The result and, given `share`, its weighted sum over the pixels."""
    batch, channels, height, width = x.shape
    source, padded = _channels_last(x), padded_width(channels)
    down, across = triton.cdiv(height, tuning.tile_rows - 2), triton.cdiv(width, TILE_COLUMNS - 2)
    tiles = batch * down * across
    processors = (
        torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 1
    )
    programs = min(tiles, PROGRAMS_PER_SM * processors)
    scratch = x.new_empty((programs, tuning.tile_rows, TILE_COLUMNS, channels))
    target = torch.empty_like(source)
    sums = x.new_empty((batch, down * across, padded), dtype=torch.float32)
    added = source if residual is None else _channels_last(residual.expand_as(x))
    triton_kernels.conv_pair[(programs,)](
        source, weights, biases, slope, added, sums if share is None else share,
        scratch, target, sums, height, width, down, across, tiles,
        C=channels, WIDTH=padded, BLOCK=tuning.pixels, ROWS=tuning.tile_rows, COLUMNS=TILE_COLUMNS,
        RESIDUAL=residual is not None, POOL=share is not None, num_warps=tuning.warps,
    )  # fmt: skip
    pooled = [] if share is None else [sums.sum(1)[:, :channels, None, None]]
    return [target.permute(0, 3, 1, 2), *pooled]
