"""ONNX stages to TensorRT engines, by one strongly typed path for TensorRT 10.3+, 11 and RTX.

The precision is in the graph's types, so no builder flag sets it.
"""

import hashlib
import importlib
import logging
import math
import re
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from lfrt.core.errors import Error, brief
from lfrt.kernels.driver import Gpu
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.tiling.planner import MAX_VALUES, largest_group

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
SUPPORTED = {CLASSIC: ((10, 3), (12, 0)), RTX: ((1, 2), (2, 0))}
SUFFIX = ".engine"
LARGEST_WINDOW = (1080, 1920)  # larger frames are tiled
TYPICAL_WINDOW = (512, 512)


@dataclass(frozen=True)
class BuildConfig:
    """Everything that the builder is told, and so everything that an engine depends on."""

    shapes: dict[str, list[list[int]]]  # the least, typical and largest of each input
    target: str | None  # None: this machine's GPU
    tf32: bool = False
    optimisation_level: int = 3


class Library:
    """TensorRT or TensorRT-RTX, with the one logger that a process may give it."""

    def __init__(self, trt: Any) -> None:
        self.trt, self.name, self.version = trt, trt.__name__, trt.__version__
        self.messages: list[tuple[Any, str]] = []
        oldest, too_new = SUPPORTED[self.name]
        if not oldest <= tuple(map(int, re.findall(r"\d+", self.version)[:2])) < too_new:
            raise Error(
                f"{self.name} {self.version} is not supported. Install {oldest[0]}.{oldest[1]} "
                f"or later, up to {too_new[0] - 1}.x."
            )
        messages = self.messages

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                messages.append((severity, message))
                del messages[:-20_000]

        self.logger = Logger()

    def last_error(self) -> str:
        worst = int(self.trt.ILogger.Severity.ERROR)
        errors = [text for severity, text in self.messages if int(severity) <= worst]
        return errors[-1][:240] if errors else "it gave no reason"

    def key(self, model: bytes, config: BuildConfig, gpu: str) -> dict[str, Any]:
        return {
            "graph": hashlib.sha256(model).hexdigest(),
            "library": self.name,
            "version": self.version,
            "gpu": gpu,
            "config": asdict(config),
        }

    def build(self, model: bytes, config: BuildConfig) -> bytes:
        trt = self.trt
        self.messages.clear()
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse(model):
            fault = parser.get_error(0)
            raise Error(
                f"TensorRT cannot take {fault.node_operator()} {fault.node_name()} "
                f"({fault.desc()[:200]}). Use another back end."
            )
        settings = builder.create_builder_config()
        settings.builder_optimization_level = config.optimisation_level
        settings.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        (settings.set_flag if config.tf32 else settings.clear_flag)(trt.BuilderFlag.TF32)
        profile = builder.create_optimization_profile()
        for name, shapes in config.shapes.items():
            profile.set_shape(name, *shapes)
        settings.add_optimization_profile(profile)
        if self.name == RTX:
            settings.num_compute_capabilities = 1
            settings.set_compute_capability(self.capability(config.target), 0)
        engine = builder.build_serialized_network(network, settings)
        if engine is None:
            raise Error(f"TensorRT built no engine ({self.last_error()}). Use another back end.")
        return bytes(engine)

    def targets(self) -> list[str]:
        """The GPUs that it builds for without having one."""
        members = self.trt.ComputeCapability.__members__ if self.name == RTX else {}
        return [name.lower() for name in members if name.startswith("SM")]

    def capability(self, target: str | None) -> Any:
        if target not in (None, *self.targets()):
            raise Error(
                f"TensorRT-RTX does not build for {target}. Choose from "
                f"{', '.join(self.targets())}, or build on the machine that has that GPU."
            )
        return getattr(self.trt.ComputeCapability, (target or "current").upper())


@cache
def library(*names: str) -> Library:
    """The first of these that is installed."""
    causes = []
    for name in names or (CLASSIC, RTX):
        try:
            return Library(importlib.import_module(name))
        except (ImportError, OSError) as error:
            causes.append(brief(error))
    extra = "tensorrt-rtx" if names == (RTX,) else "tensorrt"
    raise Error(
        f"TensorRT does not import ({'; '.join(causes)}). "
        f"Run `pip install '.[{extra}]'` in the lfrt checkout."
    )


def largest_window(manifest: Manifest, index: int) -> tuple[int, int]:
    """No tensor of the stage may pass the limit on its elements."""
    stage, multiple = manifest.stages[index], manifest.geometry.multiple
    values = MAX_VALUES / manifest.views_factor(index, largest_group(manifest))
    pixels = math.prod(LARGEST_WINDOW)
    by_power = {  # of a side, with which each kind of tensor grows
        2: stage.widest_values * pixels,
        3: stage.line_values * pixels * max(LARGEST_WINDOW),
        4: stage.pair_values * pixels**2,
    }
    shrink = min((values / max(values, size)) ** (1 / power) for power, size in by_power.items())
    rows, columns = (int(side * shrink) // multiple * multiple for side in LARGEST_WINDOW)
    return rows, columns


def build_config(manifest: Manifest, stage: int, target: str | None) -> BuildConfig:
    geometry, largest = manifest.geometry, largest_window(manifest, stage)
    typical = [min(a // geometry.scale, b) for a, b in zip(TYPICAL_WINDOW, largest, strict=True)]
    least, group = [geometry.multiple] * 2, largest_group(manifest)
    extremes = [(1, least), (group, typical), (group, list(largest))]
    tensors = {name: manifest.tensors[name] for name in manifest.stages[stage].inputs}
    shapes = {
        name: [tensor.shape(count, size) for count, size in extremes]
        for name, tensor in tensors.items()
    }
    return BuildConfig(shapes, target)


def key_for_gpu(manifest: Manifest, stage: int, model: bytes, gpu: Gpu) -> dict[str, Any]:
    """RTX engines serve a compute capability; classic ones are tuned on one model of GPU."""
    capability = f"sm{gpu.architecture}"
    target = capability if capability in library().targets() else None
    config = build_config(manifest, stage, target)
    return library().key(model, config, target or f"{gpu.name} {capability}")


def build_for(key: dict[str, Any], model: bytes) -> bytes:
    logging.getLogger("lfrt").warning("Building a TensorRT engine for %s, once.", key["gpu"])
    return library().build(model, BuildConfig(**key["config"]))
