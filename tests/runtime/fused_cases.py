"""The fused kernels against the plain graph. As a program, it has Triton interpret them."""

import sys

import torch

from lfrt.runtime.backends.pytorch import fused, fusion, interpreter
from lfrt.runtime.bundle.folder import open_bundle
from lfrt.runtime.bundle.manifest import SHARE


def stage_tensors(manifest, stage, size, device="cpu"):
    names = [*manifest.stages[stage].inputs, *manifest.stages[stage].outputs]
    described = {name: manifest.tensors[name] for name in names}
    return {
        name: torch.rand(t.shape(1, size), device=device).to(torch.half if t.half else torch.float)
        / (size[0] * size[1] if name == SHARE else 1)
        for name, t in described.items()
    }


def check(path, device, each):
    bundle = open_bundle(path)
    graph = interpreter.parse(bundle.stages("fp16")[0])
    tensors = stage_tensors(bundle.manifest, 0, (each.tile_rows - 1, 33), device)  # 2x2 tiles
    results = []
    for version in (graph, fusion.fuse(graph, each)):
        interpreter.Specialised(version, tensors)()
        results.append([tensors[name].float().clone() for name in graph.outputs])
    for plain, result in zip(*results, strict=True):
        assert (result - plain).abs().max() < 4e-3 * plain.abs().max()


if __name__ == "__main__":
    check(sys.argv[1], "cpu", fused.Tuning(*map(int, sys.argv[2:])))
