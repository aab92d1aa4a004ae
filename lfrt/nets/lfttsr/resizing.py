"""MATLAB's bicubic at 4x, up and down, as fixed convolutions on (N, C, H, W)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.core.resizing import enlarging_taps, shrinking_taps
from lfrt.nets.autocast import in_float32

SCALE = 4


def _mirrored(x: Tensor, steps: tuple[int, int]) -> Tensor:
    """The edge pixel is repeated. Two steps mirror a side that is shorter than the padding."""
    for axis in (2, 3):
        done = 0
        for step in steps:
            before = x.narrow(axis, 2 * done, step).flip(axis)
            after = x.narrow(axis, -2 * done - step, step).flip(axis)
            x = torch.cat([before, x, after], axis)
            done = done + step
    return x


class Bicubic(nn.Module):
    up: Tensor
    down: Tensor

    def __init__(self, planes: int) -> None:
        super().__init__()
        self.planes = planes
        phases = enlarging_taps(SCALE)
        taps = shrinking_taps(SCALE)
        kernels = {
            "up": np.einsum("ay,bx->abyx", phases, phases).reshape(-1, 1, 5, 5),
            "down": np.outer(taps, taps)[None, None],
        }
        for name, kernel in kernels.items():
            weight = torch.tensor(kernel, dtype=torch.float32).repeat(planes, 1, 1, 1)
            self.register_buffer(name, weight, persistent=False)

    def enlarge(self, x: Tensor) -> Tensor:
        with in_float32(x):  # pixels need more than 8 bits
            phases = functional.conv2d(_mirrored(x, (1, 1)), self.up, groups=self.planes)
        return functional.pixel_shuffle(phases, SCALE)

    def shrink(self, x: Tensor) -> Tensor:
        with in_float32(x):
            return functional.conv2d(
                _mirrored(x, (4, 2)), self.down, stride=SCALE, groups=self.planes
            )
