"""Penalties on an error."""

import torch
from torch import Tensor


def penalty(error: Tensor, kind: str) -> Tensor:
    """The first axis is the batch."""
    if kind == "l1":
        return error.abs().mean()
    if kind == "charbonnier":
        return (error.square() + 1e-6).sqrt().mean()
    squares = error.square().mean(tuple(range(1, error.ndim)))
    return (
        (squares + 1e-8).sqrt().mean() if kind == "rms" else 0.2 * (squares + 1e-6).pow(0.25).mean()
    )


def epi_penalty(error: Tensor, kind: str) -> Tensor:
    """On (N, U, V, H, W): the error of the gradients within both kinds of epipolar image."""
    return torch.stack([penalty(error.diff(dim=axis), kind) for axis in (1, 2, 3, 4)]).sum()
