"""Our Triton kernels as PyTorch operators, so that Inductor can place them in a stage."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from lfrt.runtime.backends.pytorch.gpu_forms import padded_channels, stored

CAMERAS = 4
MAX_CHANNELS = 64  # wider ones do not fit in registers
MAX_TERMS = 6  # of each kind, in one epilogue
USUAL_PROCESSORS = 132  # an H100's, where there is no GPU to ask
LONGEST_STRIP, SHORTEST_STRIP = 64, 4  # rows
DENSE_PIXELS = torch.channels_last


class Tuning(NamedTuple):
    pixels: int  # in one matrix product
    warps: int
    stages: int  # of loads in flight

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


# The last two fit the 99 KB of shared memory that an RTX card has.
TUNINGS = (Tuning(128, 8, 2), Tuning(64, 4, 1), Tuning(32, 4, 1))


class TritonLaunch(NamedTuple):
    kernel: str  # a function of `kernels.triton_kernels`
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, int]
    tuning: Tuning
    # The rest is for `lfrt profile`.
    trips: tuple[int, ...]  # of its loops, from the outermost
    bytes: int  # each tensor that it reads or writes, once
    l2_bytes: int  # every load and store
    flops: float


def run(launch: TritonLaunch) -> None:
    from lfrt.kernels import triton_kernels  # here, so that counting needs no Triton

    getattr(triton_kernels, launch.kernel)[(launch.programs,)](
        *launch.arguments,
        **launch.constants,
        **launch.tuning.options,
    )


def padded_width(channels: int) -> int:
    """Tensor cores take sides of 16 or more, and Triton takes powers of two."""
    return max(16, 1 << (channels - 1).bit_length())


def pack_blocks(blocks: Tensor) -> Tensor:
    """(..., outputs, inputs) as the kernels read them."""
    outputs, inputs = blocks.shape[-2:]
    extra = (0, padded_width(outputs) - outputs, 0, padded_width(inputs) - inputs)
    return functional.pad(blocks.transpose(-1, -2), extra).half().contiguous()


def pack_rows(rows: Sequence[Tensor], channels: int) -> Tensor:
    flat = torch.cat(list(rows)).float().view(-1, channels)
    return functional.pad(flat, (0, padded_width(channels) - channels))


def _dense(x: Tensor) -> Tensor:
    return stored(x.contiguous(memory_format=DENSE_PIXELS))


def _target(like: Tensor, channels: int, out: Tensor | None) -> Tensor:
    batch, _, height, width = like.shape
    shape = (batch, channels, height, width)
    is_same = out is not None and (out.shape, out.dtype) == (shape, like.dtype)
    if out is not None and is_same and out.is_contiguous(memory_format=DENSE_PIXELS):
        return out
    # Inductor would fill the result of `empty_like` with zeros, in a pass of its own.
    return like.new_empty_strided(shape, (height * width * channels, 1, width * channels, channels))


def _bytes(*tensors: Tensor | None) -> int:
    distinct = {StorageWeakRef(t.untyped_storage()): t for t in tensors if t is not None}
    return sum(tensor.nbytes for tensor in distinct.values())


def _chain_launch(
    source: Tensor, packed: list[Tensor], target: Tensor, tuning: list[int]
) -> TritonLaunch:
    chosen = Tuning(*tuning)
    _, channels, height, width = source.shape
    pixels = height * width
    layers = len(packed[2])
    programs = -(-pixels // chosen.pixels)
    constants = {"LAYERS": layers, "C": channels, "WIDTH": padded_width(channels)}
    return TritonLaunch(
        "view_chain",
        programs,
        (source, *packed, target, pixels),
        constants | {"BLOCK": chosen.pixels},
        chosen,
        trips=(layers, CAMERAS),
        bytes=_bytes(source, *packed) + target.nbytes,
        l2_bytes=programs * _bytes(*packed) + 2 * layers * target.nbytes,
        flops=2.0 * pixels * (packed[0].numel() + packed[3].numel()),
    )


@torch.library.custom_op("lfrt::view_chain", mutates_args=["target"])
def _view_chain(source: Tensor, packed: list[Tensor], target: Tensor, tuning: list[int]) -> None:
    assert all(tensor.is_contiguous(memory_format=DENSE_PIXELS) for tensor in (source, target))
    run(_chain_launch(source, packed, target, tuning))


def view_chain(
    x: Tensor, *packed: Tensor, channels: int, tuning: Tuning, out: Tensor | None = None
) -> Tensor:
    """Four views, side by side or as a batch, to (4, C, H, W)."""
    source = _dense(x if len(x) == CAMERAS else x.reshape(CAMERAS, channels, *x.shape[2:]))
    target = _target(source, channels, out)
    _view_chain(source, list(packed), target, list(tuning))
    return target


class Strips(NamedTuple):
    """How a convolution's programs share an image. A strip's rows are `dilation` apart."""

    rows: int
    down: int
    across: int


def strips_for(x: Tensor, dilation: int, pixels: int) -> Strips:
    """Each strip reads two rows more than it makes, and the last wave may leave the GPU idle."""
    batch, _, height, width = x.shape
    processors = USUAL_PROCESSORS
    if x.is_cuda:
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count
    choices = [
        Strips(rows, -(-height // (rows * dilation)) * dilation, -(-width // pixels))
        for rows in range(SHORTEST_STRIP, LONGEST_STRIP + 1)
    ]
    return min(choices, key=lambda s: -(-batch * s.down * s.across // processors) * (s.rows + 2))


def _conv_launch(
    source: Tensor,
    packed: list[Tensor],
    slope: float,
    dilation: int,
    projected: list[Tensor],
    added: list[Tensor],
    share: Tensor | None,
    target: Tensor,
    sums: Tensor,
    tuning: list[int],
) -> TritonLaunch:
    chosen = Tuning(*tuning)
    batch, inputs, height, width = source.shape
    outputs = target.shape[1]
    strips = strips_for(source, dilation, chosen.pixels)
    programs = batch * strips.down * strips.across
    terms = (*projected, *added)
    # A tuple of pointers cannot be empty, so the source fills its last place.
    pointers = (source, *packed, (*terms, source), sums if share is None else share, target, sums)
    constants = {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "IN_WIDTH": packed[0].shape[1],
        "OUT_WIDTH": padded_width(outputs),
        "BLOCK": chosen.pixels,
        "PROJECTED": len(projected),
        "ADDED": len(added),
        "POOL": share is not None,
    }
    steps = strips.rows + 2
    rows_read = 3 * source.nbytes * steps // strips.rows
    return TritonLaunch(
        "conv3x3",
        programs,
        (*pointers, slope, dilation, height, width, *strips),
        constants,
        chosen,
        trips=(steps,),
        bytes=_bytes(source, *packed, *terms, share) + target.nbytes,
        l2_bytes=rows_read + programs * _bytes(*packed) + (1 + len(terms)) * target.nbytes,
        flops=2.0 * programs * steps * chosen.pixels * (packed[0].numel() + packed[1].numel()),
    )


@torch.library.custom_op("lfrt::conv3x3", mutates_args=["target", "sums"])
def _conv3x3(
    source: Tensor,
    packed: list[Tensor],
    slope: float,
    dilation: int,
    projected: list[Tensor],
    added: list[Tensor],
    share: Tensor | None,
    target: Tensor,
    sums: Tensor,
    tuning: list[int],
) -> None:
    pictures = (source, *projected, *added, target)
    assert all(picture.is_contiguous(memory_format=DENSE_PIXELS) for picture in pictures)
    run(
        _conv_launch(source, packed, slope, dilation, projected, added, share, target, sums, tuning)
    )


def conv3x3(
    x: Tensor,
    taps: Tensor,
    projections: Tensor,
    biases: Tensor,
    share: Tensor | None = None,
    *terms: Tensor,
    channels: int,
    slope: float,
    dilation: int,
    tuning: Tuning,
    out: Tensor | None = None,
) -> list[Tensor]:
    """The result and, given `share`, its weighted sum over the pixels.

    The first terms pass through the `projections`, and all are added after the activation.
    """
    source = _dense(padded_channels(x))
    target = _target(source, channels, out)
    if torch.broadcast_shapes(target.shape, *(term.shape for term in terms)) != target.shape:
        raise NotImplementedError("a term that is larger than its convolution")
    others = [_dense(term.expand_as(target)) for term in terms]
    strips = strips_for(source, dilation, tuning.pixels)
    sums = x.new_empty(
        (len(x), strips.down * strips.across, padded_width(channels)), dtype=torch.float32
    )
    projected = others[: len(projections)]
    added = others[len(projections) :]
    packed = [taps, projections, biases]
    _conv3x3(source, packed, slope, dilation, projected, added, share, target, sums, list(tuning))
    return [target] if share is None else [target, sums.sum(1)[:, :channels, None, None]]


# What each operator launches, from its arguments.
LAUNCHES: dict[str, Callable[..., TritonLaunch]] = {
    "view_chain": _chain_launch,
    "conv3x3": _conv_launch,
}
