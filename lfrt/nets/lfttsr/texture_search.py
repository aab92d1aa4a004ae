"""TTSR's search and transfer, which have no weights.

A reference with a batch of one serves any number of queries. A search returns each query patch's
best cosine, (N, 1, H, W), and the row-major position of the key that has it, (N, H·W).
"""

import torch
from torch import Tensor
from torch.nn import functional

from lfrt.nets.autocast import in_float32

MIN_ENERGY = 1e-12


def search_everywhere(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    queries = functional.normalize(functional.unfold(query, 3, padding=1), dim=1)
    keys = functional.normalize(functional.unfold(key, 3, padding=1).transpose(1, 2), dim=2)
    confidence, match = torch.matmul(keys, queries).max(1)
    return confidence.reshape(-1, 1, *query.shape[2:]), match


def search_nearby(query: Tensor, key: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The same search, among the keys within `radius` of the query's own position."""
    height, width = query.shape[2:]
    side = 2 * radius + 1

    def around(x: Tensor) -> Tensor:
        (rows, columns) = x.shape[2:]
        padded = functional.pad(x, [radius] * 4)
        shifts = [
            padded[..., i : i + rows, j : j + columns] for i in range(side) for j in range(side)
        ]
        return torch.cat(shifts, 1)

    def over_patch(x: Tensor) -> Tensor:
        return functional.avg_pool2d(x, 3, 1, 1)

    def inverse_norm(x: Tensor) -> Tensor:
        return over_patch((x * x).sum(1, keepdim=True)).clamp(min=MIN_ENERGY).rsqrt()

    # Two patches' product is the sum of their nine pixels' products, and neighbours share those.
    products = (query.unsqueeze(1) * around(key).unflatten(1, (side * side, -1))).sum(2)
    inverse_norms = around(inverse_norm(key))
    off_frame = torch.where(inverse_norms > 0, 0.0, -1e9)
    best, shift = (over_patch(products) * inverse_norms + off_frame).max(1, keepdim=True)
    steps = torch.arange(-radius, radius + 1, device=query.device)
    moves = (steps[:, None] * width + steps).flatten()
    moved = moves.index_select(0, shift.flatten()).view(-1, height * width)
    match = torch.arange(height * width, device=query.device) + moved
    return best * inverse_norm(query), match


def search(query: Tensor, key: Tensor, radius: int | None) -> tuple[Tensor, Tensor]:
    with in_float32(query):
        query = query.float()
        key = key.float()
        return (
            search_everywhere(query, key) if radius is None else search_nearby(query, key, radius)
        )


def transfer(value: Tensor, match: Tensor, size: torch.Size, stride: int) -> Tensor:
    """The matched patches of `value`, overlapped at their queries' positions."""
    layout = {"kernel_size": 3 * stride, "padding": stride, "stride": stride}
    patches = functional.unfold(value, **layout).expand(match.shape[0], -1, -1)
    chosen = patches.gather(2, match.unsqueeze(1).expand(-1, patches.shape[1], -1))
    return functional.fold(chosen, (size[0] * stride, size[1] * stride), **layout) / 9
