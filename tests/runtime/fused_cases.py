"""The fused kernels against the plain graph. As a program, it has Triton interpret them."""

import sys
from functools import partial

import torch
from torch.nn import functional

from lfrt.runtime.backends.pytorch import fused, fusion, interpreter
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.bundle.manifest import SHARE


def stage_tensors(manifest, stage, size, device="cpu", fill=True):
    described = manifest.stages[stage]
    tensors = {}
    for name in (*described.inputs, *described.outputs):
        tensor = manifest.tensors[described.whole_frame_tensors.get(name, name)]
        dtype = torch.half if tensor.half else torch.float
        tensors[name] = torch.empty(tensor.shape(1, size), dtype=dtype, device=device)
        if fill:
            tensors[name].uniform_(0, 1 / (size[0] * size[1]) if name == SHARE else 1)
    return tensors


def with_kernels(model, each=fused.TUNINGS[0]):
    graph = interpreter.parse(model)
    fusion.fuse(graph, partial(fusion.always, each))
    return graph


def check_stages(path, device, each):
    bundle = open_bundle(path)
    for stage, model in enumerate(bundle.stages("fp16")[:2]):  # the second has running sums to add
        tensors, results = stage_tensors(bundle.manifest, stage, (5, 35), device), []
        for graph in (interpreter.parse(model), with_kernels(model, each)):
            interpreter.Specialised(graph, tensors)()
            outputs = bundle.manifest.stages[stage].outputs
            results.append([tensors[name].float().clone() for name in outputs])
        for plain, result in zip(*results, strict=True):
            assert (result - plain).abs().max() < 4e-3 * plain.abs().max()


def check_convolutions(device, each):
    """Dilated, with odd numbers of channels, and over several strips each way."""
    torch.manual_seed(0)
    for inputs, outputs, dilation, size in (
        (28, 16, 1, (9, each.pixels + 3)),
        (48, 48, 4, (19, 7)),
        (3, 20, 8, (5, 9)),
    ):
        x, residual = (torch.randn(2, n, *size, device=device).half() for n in (inputs, outputs))
        weight = (torch.randn(outputs, inputs, 3, 3, device=device) / 3 / inputs**0.5).half()
        bias = torch.randn(outputs, device=device)
        (result,) = fused.conv3x3(
            x,
            fused.pack_blocks(weight.permute(2, 3, 0, 1).flatten(0, 1)),
            torch.zeros(0, 16, 16, device=device).half(),
            fused.pack_rows([bias, 0 * bias], outputs),
            None,
            residual,
            channels=outputs,
            slope=0.1,
            dilation=dilation,
            tuning=each,
        )
        plain = functional.conv2d(x.float(), weight.float(), bias, 1, dilation, dilation)
        assert (result - residual - functional.leaky_relu(plain, 0.1)).abs().max() < 1e-2


if __name__ == "__main__":
    chosen = fused.Tuning(*map(int, sys.argv[2:]))
    check_convolutions("cpu", chosen)
    check_stages(sys.argv[1], "cpu", chosen)
