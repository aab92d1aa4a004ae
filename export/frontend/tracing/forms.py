"""What the lowered operators become: gathers, shuffles, slices and fixed convolutions."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.core.cubic import TORCH_SHARPNESS
from lfrt.core.resizing import enlarging_taps

CHUNKS = 32
MIN_ENERGY = 1e-24  # the square of `normalize`'s floor


def _shuffled(cells: Tensor, stride: int) -> Tensor:
    return functional.pixel_shuffle(cells, stride) if stride > 1 else cells.contiguous()


def _unit_patches(x: Tensor) -> Tensor:
    (height, width) = x.shape[2:]
    padded = functional.pad(x, [1] * 4)
    offsets = itertools.product(range(3), repeat=2)
    patches = torch.cat([padded[..., i : i + height, j : j + width] for i, j in offsets], 1)
    return patches * (patches * patches).sum(1, keepdim=True).clamp(min=MIN_ENERGY).rsqrt()


def chunked_search(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Each 3x3 query patch's best cosine and key. A chunk of the queries meets all the keys."""
    keys = _unit_patches(key).flatten(2)
    queries = _unit_patches(query).flatten(2)
    count = queries.shape[2]
    length = (count + CHUNKS - 1) // CHUNKS
    queries = functional.pad(queries, (0, length * CHUNKS - count)).transpose(1, 2)
    chunks = queries.reshape(-1, CHUNKS, length, keys.shape[1]).unbind(1)
    best, match = zip(*(torch.matmul(chunk, keys).max(2) for chunk in chunks), strict=True)
    taken = torch.arange(count)
    return torch.cat(best, 1).index_select(1, taken), torch.cat(match, 1).index_select(1, taken)


def gathered_transfer(value: Tensor, match: Tensor, size: list[int], stride: int) -> Tensor:
    """A patch is 3x3 cells, so each cell of the result is a sum of nine cells of `value`."""
    cells = functional.pixel_unshuffle(value, stride) if stride > 1 else value
    batch, channels, rows, columns = cells.shape
    height, width = size[0] // stride, size[1] // stride
    table = functional.pad(cells, [1] * 4).permute(0, 2, 3, 1).reshape(-1, channels)
    # In a tile's margin, a match may point past the tile.
    place = match.flatten().clamp(0, rows * columns - 1)
    inside = (torch.arange(rows)[:, None] + 1) * (columns + 2) + torch.arange(columns) + 1
    centre = inside.flatten().index_select(0, place).view(-1, height, width)
    if isinstance(batch, torch.SymInt) or batch > 1:
        centre = centre + torch.arange(batch)[:, None, None] * ((rows + 2) * (columns + 2))
    terms = []
    for i, j in itertools.product(range(3), repeat=2):
        # Queries past the frame get row 0, which is padding.
        index = functional.pad(centre + ((1 - i) * (columns + 2) + 1 - j), [1] * 4)
        terms.append(functional.embedding(index[:, i : i + height, j : j + width], table))
    return _shuffled(sum(terms[1:], terms[0]).permute(0, 3, 1, 2), stride)


def shifted_fold(
    patches: Tensor, size: Sequence[int], kernel: int, pad: int, stride: int
) -> Tensor:
    """Overlap-add as a sum of shifted cells, for a kernel that is a multiple of the stride."""
    span = kernel // stride
    rows, columns = ((side + 2 * pad - kernel) // stride + 1 for side in size)
    channels = patches.shape[1] // kernel**2
    planes = patches.reshape(-1, patches.shape[1], rows, columns)
    numbers = torch.arange(patches.shape[1]).view(channels, span, stride, span, stride)
    terms = [
        functional.pad(
            planes.index_select(1, numbers[:, i, :, j].flatten()),
            (j, span - 1 - j, i, span - 1 - i),
        )
        for i, j in itertools.product(range(span), repeat=2)
    ]
    padded = functional.pad(_shuffled(sum(terms[1:], terms[0]), stride), (0, stride, 0, stride))
    return padded[..., pad : pad + size[0], pad : pad + size[1]].contiguous()


def fixed_bicubic(x: Tensor, factor: int) -> Tensor:
    phases = enlarging_taps(factor, TORCH_SHARPNESS).tolist()
    kernels = [[[[a * b for b in across] for a in down]] for down in phases for across in phases]
    weight = torch.tensor(kernels * x.shape[1], dtype=x.dtype)
    padded = functional.pad(x, [2] * 4, "replicate")
    return _shuffled(functional.conv2d(padded, weight, groups=x.shape[1]), factor)


def box_filter(x: Tensor, side: int) -> Tensor:
    """ONNX Runtime runs this eight times as fast as the pooling."""
    weight = torch.tensor([[[[1 / side**2] * side] * side]] * x.shape[1], dtype=x.dtype)
    return functional.conv2d(x, weight, padding=side // 2, groups=x.shape[1])


def into_grids(views: Tensor) -> Tensor:
    """(A², C, H, W) as (H·W, C, A, A). Channels-last back ends then move whole runs of channels."""
    side = math.isqrt(views.shape[0])
    return views.permute(2, 3, 0, 1).reshape(-1, side, side, views.shape[1]).permute(0, 3, 1, 2)


def out_of_grids(grids: Tensor, like: Tensor) -> Tensor:
    pixels = grids.permute(0, 2, 3, 1).reshape(*like.shape[2:], like.shape[0], grids.shape[1])
    return pixels.permute(2, 3, 0, 1).contiguous()
