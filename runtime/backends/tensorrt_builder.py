"""ONNX stages to TensorRT engines, by one strongly typed path for TensorRT 10.3+, 11 and RTX.

The precision is in the graph's types, so no builder flag sets it.
"""

import hashlib
import importlib
import logging
import math
import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

from lfrt.core.errors import AbsentError, Error, brief
from lfrt.kernels.driver import Gpu, extra_for
from lfrt.runtime.backends.portable import with_old_sampling
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.tiling.planner import MAX_VALUES, NO_LIMIT, largest_group

CLASSIC = "tensorrt"
RTX = "tensorrt_rtx"
SUPPORTED = {CLASSIC: ((10, 3), (12, 0)), RTX: ((1, 4), (2, 0))}
SUFFIX = ".engine"
BUILDER_REVISION = 2  # raise it when the same graph and settings must give another engine
LARGEST_WINDOW = (1080, 1920)  # larger frames are tiled
LARGEST_FRAME = (2160, 4096)  # of what a tiled model needs whole, in its usual engines
TYPICAL_WINDOW = (512, 512)
# RTX may insist on the scratch memory of an engine's largest window, so that window is held to
# this many live values. Its builder reports 3 to 9 bytes for each.
RTX_LIVE_VALUES = 10**9

Shapes = dict[str, list[int]]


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
        self.trt = trt
        self.name = trt.__name__
        self.version = trt.__version__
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

    def logged(self, level: str) -> list[str]:
        """The messages of this severity or worse."""
        worst = int(getattr(self.trt.ILogger.Severity, level))
        return [text for severity, text in self.messages if int(severity) <= worst]

    def last_error(self) -> str:
        errors = self.logged("ERROR")
        return errors[-1][:240] if errors else "it gave no reason"

    def key(self, model: bytes, config: BuildConfig, gpu: str) -> dict[str, Any]:
        return {
            "graph": hashlib.sha256(model).hexdigest(),
            "library": self.name,
            "version": self.version,
            "gpu": gpu,
            "config": asdict(config),
            "builder": BUILDER_REVISION,
        }

    def parse(self, builder: Any, model: bytes) -> tuple[Any, Any]:
        """The network, and the parser that owns its weights."""
        trt = self.trt
        (model, modes) = with_old_sampling(model, valid=False)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        if not parser.parse(model):
            fault = parser.get_error(0)
            raise Error(
                f"TensorRT cannot take {fault.node_operator()} {fault.node_name()} "
                f"({fault.desc()[:200]}). Use another back end."
            )
        for name, mode in self.sampling_modes(network).items() if modes else ():
            if mode != modes.get(name, mode):
                raise Error(
                    f"{self.name} {self.version} reads the {modes[name]} sampling of {name} as "
                    f"{mode}. Upgrade it, or use another back end."
                )
        return network, parser

    def sampling_modes(self, network: Any) -> dict[str, str]:
        layers = [layer for layer in network if layer.type == self.trt.LayerType.GRID_SAMPLE]
        for layer in layers:
            layer.__class__ = self.trt.IGridSampleLayer  # the bindings' own way to downcast
        return {layer.name: layer.interpolation_mode.name.lower() for layer in layers}

    def build(self, model: bytes, config: BuildConfig) -> bytes:
        trt = self.trt
        self.messages.clear()
        builder = trt.Builder(self.logger)
        network, _parser = self.parse(builder, model)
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
def _imported(name: str) -> Library:
    return Library(importlib.import_module(name))


def library(*names: str) -> Library:
    """The first of these that is installed."""
    causes: list[Exception] = []
    for name in names or (CLASSIC, RTX):
        try:
            return _imported(name)
        except (ImportError, OSError) as error:
            causes.append(error)
    absent = all(isinstance(c, ModuleNotFoundError) and c.name in SUPPORTED for c in causes)
    extra = extra_for("tensorrt-rtx" if names == (RTX,) else "tensorrt")
    raise (AbsentError if absent else Error)(
        f"TensorRT does not import ({'; '.join(map(brief, causes))}). "
        f"Run `pip install '.[{extra}]'` in the lfrt checkout."
    )


def largest_window(manifest: Manifest, index: int, rtx: bool) -> tuple[int, int]:
    """No tensor of the stage may pass the limit on its elements."""
    if manifest.size:
        return manifest.size[0], manifest.size[1]
    stage = manifest.stages[index]
    multiple = manifest.description.multiple
    views = manifest.views_factor(index, largest_group(manifest))
    tiled = manifest.tileable and stage.reach is not None
    window = LARGEST_FRAME if manifest.tileable and not tiled else LARGEST_WINDOW
    pixels = math.prod(window)
    by_power = [  # the power of a side with which a count grows, the count, and its limit
        (2, stage.widest_values * pixels, MAX_VALUES),
        (3, stage.line_values * pixels * max(window), MAX_VALUES),
        (4, stage.pair_values * pixels**2, MAX_VALUES),
        (2, stage.live_values * pixels * (rtx and tiled), RTX_LIVE_VALUES),
    ]
    shrink = min(
        (limit / max(limit, views * count)) ** (1 / power) for power, count, limit in by_power
    )
    rows, columns = (-(-int(side * shrink) // multiple) * multiple for side in window)
    return rows, columns


def window_limit(manifest: Manifest, index: int, rtx: bool) -> tuple[int, int]:
    """For the planner. A stage that cannot be tiled gets an engine for the frame at hand, unless
    its attention would then pass the limit on a tensor's elements."""
    stage = manifest.stages[index]
    is_tiled = manifest.tileable and stage.reach is not None
    if is_tiled or manifest.size or stage.pair_values or stage.line_values:
        return largest_window(manifest, index, rtx)
    return NO_LIMIT


def build_config(manifest: Manifest, index: int, target: str | None, rtx: bool) -> BuildConfig:
    description = manifest.description
    stage = manifest.stages[index]
    largest = largest_window(manifest, index, rtx)
    group = largest_group(manifest)
    usual = [description.padded(side // description.scale) for side in TYPICAL_WINDOW]
    typical = manifest.size or list(map(min, usual, largest))
    smallest = manifest.size or [description.multiple] * 2
    shapes = {
        name: [
            manifest.tensors[stage.whole_frame_tensors.get(name, name)].shape(count, size)
            for count, size in (
                (1, smallest),
                (group, typical),
                (group, LARGEST_FRAME if name in stage.whole_frame_tensors else largest),
            )
        ]
        for name in stage.inputs
    }
    return BuildConfig(shapes, target)


def key_for_gpu(
    manifest: Manifest, stage: int, model: bytes, gpu: Gpu, shapes: Shapes | None = None
) -> dict[str, Any]:
    """RTX engines serve a compute capability; classic ones are tuned on one model of GPU."""
    capability = f"sm{gpu.architecture}"
    target = capability if capability in library().targets() else None
    config = build_config(manifest, stage, target, library().name == RTX)
    if shapes:
        config = replace(config, shapes={name: [shape] * 3 for name, shape in shapes.items()})
    return library().key(model, config, target or f"{gpu.name} {capability}")


def build_for(key: dict[str, Any], model: bytes) -> bytes:
    logging.getLogger("lfrt").warning("Building a TensorRT engine for %s, once.", key["gpu"])
    return library().build(model, BuildConfig(**key["config"]))
