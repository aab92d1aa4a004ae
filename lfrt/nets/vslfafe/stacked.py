"""VS-LFAFE's forward pass on stacked views, for training.

It reads the literal module's own parameters and computes the same function without flips,
dilation or the OUT²·C-channel tensor, which makes a training step several times faster.
Features are [N·A², C, H, W].
"""

from functools import singledispatchmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from lfrt.nets.vslfafe import network as vslfafe


class StackedForward:
    """Luma views [N, A², H, W] to luma views [N, OUT², H, W]."""

    def __init__(self, network: vslfafe.VSLFAFE) -> None:
        self.network = network
        self.side = network.config.views_in
        self.views = self.side**2

    def __call__(self, views: Tensor) -> Tensor:
        network = self.network
        shallow = self.run(network.shallow, views.flatten(0, 1).unsqueeze(1))
        features = self.run(network.body, shallow.contiguous(memory_format=torch.channels_last))
        downsample = network.upsample[0]
        expand = network.upsample[1]
        narrow = self._across_views(features, _tensor(downsample.weight), _tensor(downsample.bias))
        with torch.autocast(views.device.type, enabled=False):  # pixels need more than 8 bits
            fuse = network.reconstruct.weight.flatten()
            weight = torch.tensordot(fuse, _tensor(expand.weight).unflatten(0, (len(fuse), -1)), 1)
            bias = fuse @ _tensor(expand.bias).view(len(fuse), -1) + _tensor(
                network.reconstruct.bias
            )
            dense = functional.conv2d(narrow.float(), weight, bias)
            if network.config.over_blend:
                dense = dense + functional.conv2d(views, network.blend.view(-1, self.views, 1, 1))
        return dense

    def _across_views(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """An A x A stride-A convolution: [N·A², C, H, W] to [N, outputs, H, W]."""
        pixels = torch.cat(x.permute(0, 2, 3, 1).unflatten(0, (-1, self.views)).unbind(1), 3)
        matrix = weight.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(pixels, matrix, bias).permute(0, 3, 1, 2)

    def _shuffle(self, x: Tensor) -> Tensor:
        """A pixel shuffle by A: [N, C·A², H, W] to [N·A², C, H, W]."""
        split = torch.unflatten(x, 1, (-1, self.views)).permute(0, 2, 3, 4, 1)
        return split.contiguous().flatten(0, 1).permute(0, 3, 1, 2)

    @singledispatchmethod
    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """Activations do not depend on the layout."""
        result: Tensor = module(x)
        return result

    @run.register
    def _(self, module: nn.Conv2d, x: Tensor) -> Tensor:
        if module.stride != (1, 1):
            return self._across_views(x, module.weight, _tensor(module.bias))
        return functional.conv2d(x, module.weight, module.bias, padding=module.kernel_size[0] // 2)

    @run.register
    def _(self, module: nn.PixelShuffle, x: Tensor) -> Tensor:
        return self._shuffle(x)

    @run.register
    def _(self, module: nn.PReLU, x: Tensor) -> Tensor:
        return functional.prelu(x, module.weight.to(x.dtype))

    @run.register
    def _(self, module: nn.Sequential, x: Tensor) -> Tensor:
        for layer in module:
            x = self.run(layer, x)
        return x

    @run.register
    def _(self, module: vslfafe.Cascade, x: Tensor) -> Tensor:
        stages = []
        for layer in module.layers:
            x = self.run(layer, x)
            stages.append(x)
        return self.run(module.fuse, torch.cat(stages, 1))

    @run.register
    def _(self, module: vslfafe.SpatialBranch, x: Tensor) -> Tensor:
        return self.run(module.groups, x) + x

    @run.register
    def _(self, module: vslfafe.ViewSelective, x: Tensor) -> Tensor:
        last = self.side - 2
        crops = range(last + 1)
        # Each crop is a 2x2 window of the views at (row, column); each flip mirrors the weights.
        windows: list[tuple[nn.Conv2d, int, int, list[int]]] = [
            *((module.left_up, i, j, []) for i in crops for j in crops),
            *((module.left_bottom, last, j, [2]) for j in crops),
            *((module.left_right, i, last, [3]) for i in crops),
            (module.right_bottom, last, last, [2, 3]),
        ]
        weights = [
            functional.pad(conv.weight.flip(axes), (column, last - column, row, last - row))
            for conv, row, column, axes in windows
        ]
        bias = torch.cat([_tensor(conv.bias) for conv, *_ in windows])
        # Putting the rows in the shuffle's order leaves only whole channel runs to move.
        order = torch.arange(len(bias), device=x.device).view(-1, self.views).T.flatten()
        expanded = self._across_views(x, torch.cat(weights)[order], bias[order])
        pixels = expanded.permute(0, 2, 3, 1).unflatten(3, (self.views, -1))
        views = torch.stack(pixels.unbind(3), 1).flatten(0, 1).permute(0, 3, 1, 2)
        return functional.leaky_relu(views, vslfafe.ANGULAR_SLOPE)

    @run.register
    def _(self, module: vslfafe.AttentionResidual, x: Tensor) -> Tensor:
        features = x
        for layer in module.layers:
            features = features + self.run(layer, features)
        pixels = features.permute(0, 2, 3, 1).unflatten(0, (-1, self.views))  # [N, A², H, W, C]
        gate: Tensor = module.gate(pixels.mean((1, 2, 3))[:, :, None, None])
        attended: Tensor = pixels * gate.view(len(gate), 1, 1, 1, -1)
        return attended.flatten(0, 1).permute(0, 3, 1, 2) + x

    @run.register
    def _(self, module: vslfafe.Block, x: Tensor) -> Tensor:
        features = torch.cat([self.run(branch, x) for branch in module.branches.values()], 1)
        return self.run(module.attention, self.run(module.fuse, features))


def _tensor(parameter: object) -> Tensor:
    assert isinstance(parameter, Tensor)
    return parameter
