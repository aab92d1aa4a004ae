"""A bundle's `manifest.json`: all that the runtime knows about a model."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from lfrt.core.colour import CONVENTION
from lfrt.core.errors import Error

FORMAT = 2
KEPT = "kept as traced: "  # starts the entries of `rewrites` that say what was not rewritten
UNSIGNED = "int8_unsigned"  # the variant of INT8 for ONNX Runtime on a CPU, where a bundle has it
EQUALISED = ".equalised"  # ends the name of what an INT8 layer rounds
INEXACT_MARGIN = 8  # for a network with no finite reach, as BasicLFSR has it

# The tensors that the runtime feeds to the stages and takes from them.
VIEWS = "views"  # (IN², planes, H, W)
POSITIONS = "positions"  # (views wanted, 2): row and column on the output grid
SHARE = "share"  # (1, 1, H, W): each pixel's weight in the frame's mean; 0 in a tile's margin
DENSE = "dense"  # (OUT² or views wanted, planes·scale², H, W)
DISPARITY = "disparity"  # (views wanted, 1, H, W), in pixels for each step of the grid
REFERENCE = "reference"  # like one view of "dense": what a pipeline takes its texture from
DRAFTS = "drafts"  # like "dense": what the last stage refines, where a model has such a stage
UNMATCHED = "unmatched"  # a mean: the share of the frame on which the cameras never agree


@dataclass(frozen=True)
class Geometry:
    """What a model takes and makes."""

    views_in: int = 2
    views_out: int = 7
    scale: int = 1
    planes: int = 1  # 1 is luma; 3 is YCbCr
    positional: bool = False  # the views to make are an input of the graph
    layout: str = "mosaic"  # of the source module; the stages always take a stack of views
    multiple: int = 1  # sides that the model needs; frames are extended by their edge to fit

    def padded(self, side: int) -> int:
        return -(-side // self.multiple) * self.multiple


@dataclass(frozen=True)
class Tensor:
    kind: Literal["planar", "mean", "positions"]  # a mean is (batch, channels, 1, 1)
    batch: int | None  # None: one for each view wanted
    channels: int
    reduction: int = 1  # a planar tensor's sides are the frame's over this, rounded up
    half: bool = False  # float16 in the FP16 stages

    def shape(self, views: int, size: Sequence[int]) -> list[int]:
        reduced = [-(-side // self.reduction) for side in size]
        pixels = {"planar": reduced, "mean": (1, 1), "positions": ()}[self.kind]
        return [self.batch or views, self.channels, *pixels]


@dataclass(frozen=True)
class Stage:
    """A part of the graph with no global reduction inside.

    It outputs each mean as its own tile's part, and takes the sums over all tiles as inputs.
    A positional model's last stage makes a few views at a time, on the tile of the stage before.
    A stage with `each` runs for a few views at a time too, until it has made them all.
    Costs are for one pixel position and, in those two kinds of stage, for one view.
    """

    inputs: list[str]
    outputs: list[str]
    reach: int | None  # pixels; None if a result may depend on any pixel
    multiply_adds: float
    live_values: float  # the most that exist at once
    widest_values: float  # in any one tensor
    pair_values: float = 0  # alive for each pair of pixels, as in global attention
    # Its tensors that hold a few views, and the tensors of all views that they are slices of.
    each: dict[str, str] = field(default_factory=dict)
    line_values: float = 0  # for each pair of pixels in a row or column, as in EPI attention

    def peak_values(self, rows: int, columns: int) -> float:
        pixels = rows * columns
        pairs = self.pair_values * pixels + self.line_values * max(rows, columns)
        return pixels * (self.live_values + pairs)

    @property
    def reads(self) -> list[str]:
        return [self.each.get(name, name) for name in self.inputs]

    @property
    def writes(self) -> list[str]:
        return [self.each.get(name, name) for name in self.outputs]

    @property
    def per_view(self) -> bool:
        return POSITIONS in self.inputs or bool(self.each)


@dataclass(frozen=True)
class Manifest:
    name: str
    geometry: Geometry
    tensors: dict[str, Tensor]
    stages: list[Stage]
    stride: int  # tile origins are multiples of it
    precisions: list[str]  # those that passed their gate
    precision: str | None = None  # named at build time, and so kept
    # For each reduced precision, the PSNR at which a machine must reproduce the references.
    floors: dict[str, float] = field(default_factory=dict)
    tiling_db: float | None = None  # if it cannot be tiled exactly: small tiles against the whole
    random_weights: bool = False
    colour: str = CONVENTION
    rewrites: dict[str, int] = field(default_factory=dict)
    references: int = 0
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 of each
    result: str = DENSE  # the tensor that becomes the views
    search: str | None = None  # as `lfrt build --search` was given

    @property
    def label(self) -> str:
        return (
            f"{self.name} (RANDOM WEIGHTS: for timing only)" if self.random_weights else self.name
        )

    @property
    def tileable(self) -> bool:
        """A stage in the middle may still take the whole frame, between tiled ones."""
        return None not in (self.stages[0].reach, self.stages[-1].reach)

    def unrefined(self) -> "Manifest":
        """Without the last stage, for a model that has drafts."""
        tensors = {name: tensor for name, tensor in self.tensors.items() if name != DENSE}
        return replace(self, stages=self.stages[:-1], tensors=tensors, result=DRAFTS)

    def inexactly_tiled(self) -> "Manifest":
        return replace(self, stages=[replace(s, reach=INEXACT_MARGIN) for s in self.stages])

    def variant(self, precision: str, on_gpu: bool) -> str:
        """The stages to run. Around its integers, INT8 uses FP16 on a GPU if FP16 passed."""
        return (
            "int8_fp16"
            if precision == "int8" and on_gpu and "fp16" in self.precisions
            else precision
        )

    def views_factor(self, stage: int, views: int) -> int:
        """What a stage's costs are multiplied by, for this many views."""
        return views if self.stages[stage].per_view else 1

    def flops(self) -> float:
        """For one pixel position and all views."""
        views = self.geometry.views_out**2
        return 2 * sum(
            s.multiply_adds * self.views_factor(i, views) for i, s in enumerate(self.stages)
        )

    def to_json(self) -> str:
        content = {"format": FORMAT, **asdict(self)}
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"


def stage_file(variant: str, index: int) -> str:
    return f"{variant}_stage{index}.onnx"


def parse_manifest(data: bytes, where: object) -> Manifest:
    try:
        content = json.loads(data)
        if content["format"] > FORMAT:
            raise Error(
                f"{where} has bundle format {content['format']}, and this lfrt reads up to "
                f"{FORMAT}. Upgrade lfrt."
            )
        if content.pop("checksum") != _checksum(content):
            raise ValueError("it differs from its checksum")
        del content["format"]
        content["geometry"] = Geometry(**content["geometry"])
        content["tensors"] = {name: Tensor(**t) for name, t in content["tensors"].items()}
        content["stages"] = [Stage(**stage) for stage in content["stages"]]
        return Manifest(**content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(
            f"The manifest of {where} is damaged or edited ({error}). Copy or build it again."
        ) from error


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
