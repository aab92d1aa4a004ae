"""The user's own module is traced and compared, and not a copy. So it is put back as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def attributes_restored(network: nn.Module) -> Iterator[None]:
    """Whatever a run keeps on its modules, such as a cached grid, is gone afterwards."""
    saved = []
    for module in network.modules():
        attributes = dict(vars(module))
        held = [
            (container, copy.copy(container))
            for container in attributes.values()
            if isinstance(container, dict | list)
        ]
        saved.append((module, attributes, held))
    try:
        yield
    finally:
        for module, attributes, held in saved:
            vars(module).clear()
            vars(module).update(attributes)
            for container, content in held:
                if isinstance(container, list):
                    container[:] = content
                else:
                    container.clear()
                    container.update(content)


@contextmanager
def borrowed(network: nn.Module) -> Iterator[nn.Module]:
    """For the length of the block, the module may be moved to the CPU and changed."""
    tensors = [(tensor, tensor.data) for tensor in (*network.parameters(), *network.buffers())]
    gradients = [(parameter, parameter.grad) for parameter in network.parameters()]
    with attributes_restored(network):
        try:
            for parameter, _ in gradients:
                parameter.grad = None
            for tensor, data in tensors:
                tensor.data = data.to("cpu", copy=True)
            yield network
        finally:
            for tensor, data in tensors:
                tensor.data = data
            for parameter, gradient in gradients:
                parameter.grad = gradient
