"""Quantisation-aware fine-tuning toward the float model's own results. It needs no ground truth."""

from collections.abc import Callable, Sequence

import torch

from lfrt.calibration.sensitivity import Sample, relative_error
from lfrt.calibration.simulator import Simulator

WEIGHT_RATE = 1e-3  # of a layer's typical weight
GAIN_RATE = 5e-3
REPORT_EVERY = 50  # steps
BATCH = 2
SOFTENING = 0.1  # the logarithm keeps one hard crop from swamping the others


def fine_tune(
    simulator: Simulator, samples: Sequence[Sample], steps: int, progress: Callable[[str], object]
) -> None:
    """Learn the weights, biases and gains of the layers that are in INT8."""
    layers = [layer for layer in simulator.layers if layer.enabled]
    gains = {layer.source: layer.log_gains for layer in layers}
    groups = [{"params": list(gains.values()), "lr": GAIN_RATE}] + [
        {"params": [layer.weight, layer.bias], "lr": WEIGHT_RATE * float(layer.weight.std())}
        for layer in layers
    ]
    parameters = [*gains.values(), *(p for layer in layers for p in (layer.weight, layer.bias))]
    for parameter in parameters:
        parameter.requires_grad_()
    optimiser = torch.optim.Adam(groups, eps=1e-12)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda n: min((n + 1) / 10, 1 - n / steps)
    )
    for step in range(steps):
        if step % REPORT_EVERY == 0:
            progress(f"Fine-tuning in INT8, step {step + 1} of {steps}")
        for index in range(step * BATCH, (step + 1) * BATCH):
            (relative_error(simulator, samples[index % len(samples)]) + SOFTENING).log().backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    for parameter in parameters:
        parameter.requires_grad_(False)
