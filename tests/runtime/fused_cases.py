"""The fused kernels against the plain graph. As a program, it has Triton interpret them."""

import sys

import torch

from lfrt.runtime.backends.pytorch import fused, interpreter, tuning
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.bundle.manifest import SHARE


def stage_tensors(manifest, stage, size, device="cpu"):
    names = [*manifest.stages[stage].inputs, *manifest.stages[stage].outputs]
    whole = manifest.stages[stage].whole
    described = {name: manifest.tensors[whole.get(name, name)] for name in names}
    return {
        name: torch.rand(t.shape(1, size), device=device).to(torch.half if t.half else torch.float)
        / (size[0] * size[1] if name == SHARE else 1)
        for name, t in described.items()
    }


def check(path, device, each):
    bundle = open_bundle(path)
    for stage, model in enumerate(bundle.stages("fp16")[:2]):  # the second has running sums to add
        size = (each.tile_rows - 1, 33)  # 2x2 tiles
        tensors, results = stage_tensors(bundle.manifest, stage, size, device), []
        for graph in (interpreter.parse(model), tuning.with_kernels(model, each)):
            interpreter.Specialised(graph, tensors)()
            results.append(
                [tensors[n].float().clone() for n in bundle.manifest.stages[stage].outputs]
            )
        for plain, result in zip(*results, strict=True):
            assert (result - plain).abs().max() < 4e-3 * plain.abs().max()


if __name__ == "__main__":
    check(sys.argv[1], "cpu", fused.Tuning(*map(int, sys.argv[2:])))
