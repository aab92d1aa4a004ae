"""Our Triton kernels as PyTorch operators, so that `torch.compile` can place them in a stage."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

CAMERAS = 4
MAX_CHANNELS = 64  # wider ones do not fit in registers
MAX_TERMS = 6  # of each kind, in one epilogue
TILE_COLUMNS = 32
PROGRAMS_PER_SM = 2
DENSE_PIXELS = torch.channels_last


class Tuning(NamedTuple):
    pixels: int  # in one matrix product
    warps: int
    tile_rows: int


TUNINGS = (Tuning(128, 8, 32), Tuning(64, 4, 16), Tuning(128, 8, 16))


def padded_width(channels: int) -> int:
    """Tensor cores take sides of 16 or more, and Triton takes powers of two."""
    return max(16, 1 << (channels - 1).bit_length())


def pack_blocks(blocks: Tensor) -> Tensor:
    """(..., outputs, inputs) as the kernels read them."""
    extra = padded_width(blocks.shape[-1]) - blocks.shape[-1]
    return functional.pad(blocks.transpose(-1, -2), (0, extra, 0, extra)).half().contiguous()


def pack_rows(rows: Sequence[Tensor], channels: int) -> Tensor:
    flat = torch.cat(list(rows)).float().view(-1, channels)
    return functional.pad(flat, (0, padded_width(channels) - channels))


def _kernels() -> Any:
    """Imported on launch, so that counting needs no Triton."""
    from lfrt.kernels import triton_kernels

    return triton_kernels


def _dense(x: Tensor) -> Tensor:
    """`as_strided` makes Inductor store a tensor once, and not once for each kernel that reads
    it."""
    x = x.contiguous(memory_format=DENSE_PIXELS)
    return x.as_strided(x.shape, x.stride())


def _target(like: Tensor, out: Tensor | None) -> Tensor:
    fits = (
        out is not None
        and out.is_contiguous(memory_format=DENSE_PIXELS)
        and out.dtype == like.dtype
    )
    _, channels, height, width = like.shape
    strides = (height * width * channels, 1, width * channels, channels)
    # Inductor would fill the result of `empty_like` with zeros, in a pass of its own.
    return out if out is not None and fits else like.new_empty_strided(like.shape, strides)


def _tiles(x: Tensor, tile_rows: int) -> tuple[int, int]:
    return -(-x.shape[2] // (tile_rows - 2)), -(-x.shape[3] // (TILE_COLUMNS - 2))


@torch.library.custom_op("lfrt::view_chain", mutates_args=["target"])
def _view_chain(source: Tensor, packed: list[Tensor], target: Tensor, tuning: list[int]) -> None:
    assert all(each.is_contiguous(memory_format=DENSE_PIXELS) for each in (source, target))
    (block, warps, _), channels, pixels = tuning, source.shape[1], source[0, 0].numel()
    _kernels().view_chain[(-(-pixels // block),)](
        source, *packed, target, pixels,
        LAYERS=len(packed[2]), C=channels, WIDTH=padded_width(channels), BLOCK=block,
        num_warps=warps, num_stages=2,
    )  # fmt: skip


@torch.library.custom_op("lfrt::conv_pair", mutates_args=["target", "sums"])
def _conv_pair(
    source: Tensor,
    packed: list[Tensor],
    slope: float,
    projected: list[Tensor],
    added: list[Tensor],
    share: Tensor | None,
    target: Tensor,
    sums: Tensor,
    tuning: list[int],
) -> None:
    pictures = (source, *projected, *added, target)
    assert all(each.is_contiguous(memory_format=DENSE_PIXELS) for each in pictures)
    (batch, channels, height, width), (block, warps, rows) = source.shape, tuning
    down, across = _tiles(source, rows)
    processors = (
        torch.cuda.get_device_properties(source.device).multi_processor_count
        if source.is_cuda
        else 1
    )
    programs = min(batch * down * across, PROGRAMS_PER_SM * processors)
    scratch = source.new_empty((programs, rows, TILE_COLUMNS, channels))
    # A tuple of pointers cannot be empty, so the source fills its last place.
    _kernels().conv_pair[(programs,)](
        source, *packed, slope, (*projected, *added, source), sums if share is None else share,
        scratch, target, sums, height, width, down, across, batch * down * across,
        C=channels, WIDTH=padded_width(channels), BLOCK=block, ROWS=rows, COLUMNS=TILE_COLUMNS,
        PROJECTED=len(projected), ADDED=len(added), POOL=share is not None, num_warps=warps,
    )  # fmt: skip


def view_chain(
    x: Tensor, *packed: Tensor, channels: int, tuning: Tuning, out: Tensor | None = None
) -> Tensor:
    """Four views, side by side or as a batch, to (4, C, H, W)."""
    source = _dense(x if len(x) == CAMERAS else x.reshape(CAMERAS, channels, *x.shape[2:]))
    target = _target(source, out if out is not None and out.shape == source.shape else None)
    _view_chain(source, list(packed), target, list(tuning))
    return target


def conv_pair(
    x: Tensor,
    weights: Tensor,
    biases: Tensor,
    share: Tensor | None = None,
    *terms: Tensor,
    projected: int,
    slope: float,
    tuning: Tuning,
    out: Tensor | None = None,
) -> list[Tensor]:
    """The result and, given `share`, its weighted sum over the pixels.

    The first `projected` terms pass through 1x1s of their own, and all are added to the result.
    """
    if torch.broadcast_shapes(x.shape, *(term.shape for term in terms)) != x.shape:
        raise NotImplementedError("a term that is larger than its convolution")
    (batch, channels), (down, across) = x.shape[:2], _tiles(x, tuning.tile_rows)
    source, others = (
        _dense(x),
        [_dense(term if term.shape == x.shape else term.expand_as(x)) for term in terms],
    )
    target = _target(source, out)
    sums = x.new_empty((batch, down * across, padded_width(channels)), dtype=torch.float32)
    _conv_pair(
        source, [weights, biases], slope, others[:projected], others[projected:], share,
        target, sums, list(tuning),
    )  # fmt: skip
    return [target] if share is None else [target, sums.sum(1)[:, :channels, None, None]]


def _bytes(*tensors: Tensor | None) -> int:
    distinct = {StorageWeakRef(t.untyped_storage()): t for t in tensors if t is not None}
    return sum(tensor.numel() * tensor.itemsize for tensor in distinct.values())


def _chain_cost(call: dict[str, Any]) -> tuple[int, float]:
    source, packed = call["source"], call["packed"]
    products = packed[0].numel() + packed[3].numel()
    return _bytes(source, *packed) + _bytes(source), 2.0 * source[0, 0].numel() * products


def _pair_cost(call: dict[str, Any]) -> tuple[int, float]:
    """The rim of each tile is convolved twice, which counts. The scratch tile stays in L2."""
    source, rows = call["source"], call["tuning"][2]
    tiles = len(source) * _tiles(source, rows)[0] * _tiles(source, rows)[1]
    products = 9 * rows + (9 + len(call["projected"])) * (rows - 2)
    flops = 2.0 * tiles * TILE_COLUMNS * products * padded_width(source.shape[1]) ** 2
    read = _bytes(source, *call["packed"], *call["projected"], *call["added"], call["share"])
    return read + _bytes(source), flops


# Bytes and floating-point operations of a launch, from its arguments by name.
COSTS: dict[str, Callable[[dict[str, Any]], tuple[int, float]]] = {
    "view_chain": _chain_cost,
    "conv_pair": _pair_cost,
}
