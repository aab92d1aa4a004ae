"""A bundle's `manifest.json`: all that the runtime knows about a model."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from lfrt.core.colour import CONVENTION
from lfrt.core.errors import Error
from lfrt.core.precisions import FP16, FP32, GPU_PRECISIONS, PRECISIONS, Precision
from lfrt.model import DENSE, POSITIONS, VIEWS, Description
from lfrt.runtime.bundle.migration import migrated
from lfrt.runtime.bundle.sizes import holds

FORMAT = 4
AS_TRACED = "kept as traced: "  # starts the entries of `rewrites` that say what was not rewritten
UNSIGNED = "int8_unsigned"  # the variant of INT8 for ONNX Runtime on a CPU, where a bundle has it
EQUALISED = ".equalised"  # ends the name of what an INT8 layer rounds
INEXACT_MARGIN = 8  # for a network with no finite reach, as BasicLFSR has it
LONGEST_SLIVER = 512
MAX_ELONGATION = 64
SHARE = "share"  # (1, 1, H, W): each pixel's weight in the frame's mean; 0 in a tile's margin


class Variant(NamedTuple):
    """One set of a bundle's stage files."""

    name: str
    floats: Precision  # of all that is not an integer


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

    It outputs its own tile's share of each mean, and takes the sums over all tiles as inputs.
    Costs are for one pixel position and, in a stage that runs per view, for one view.
    """

    inputs: list[str]
    outputs: list[str]
    reach: int | None  # pixels; None if a result may depend on any pixel
    multiply_adds: float
    live_values: float  # the most that exist at once
    widest_values: float  # in any one tensor
    pair_values: float = 0  # alive for each pair of pixels, as in global attention
    # Its tensors that hold a few views, and the tensors of all views that they are slices of.
    per_view_tensors: dict[str, str] = field(default_factory=dict)
    line_values: float = 0  # for each pair of pixels in a row or column, as in EPI attention
    # Its inputs that cover the whole frame even when it runs on a tile, and their sources.
    whole_frame_tensors: dict[str, str] = field(default_factory=dict)
    kernel: str | None = None  # a kernel of lfrt's that can run in place of the graph

    def peak_values(self, rows: int, columns: int) -> float:
        pixels = rows * columns
        pairs = self.pair_values * pixels + self.line_values * max(rows, columns)
        return pixels * (self.live_values + pairs)

    @property
    def reads(self) -> list[str]:
        """The tensors of which it needs the tile."""
        return [
            self.per_view_tensors.get(name, name)
            for name in self.inputs
            if name not in self.whole_frame_tensors
        ]

    @property
    def writes(self) -> list[str]:
        return [self.per_view_tensors.get(name, name) for name in self.outputs]

    @property
    def per_view(self) -> bool:
        return POSITIONS in self.inputs or bool(self.per_view_tensors)


@dataclass(frozen=True)
class Manifest:
    name: str
    description: Description
    tensors: dict[str, Tensor]
    stages: list[Stage]
    stride: int  # tile origins are multiples of it
    precisions: list[str]  # those that passed their gate
    precision: str | None = None  # named at build time, and so the default
    # For each reduced precision, the PSNR at which a machine must reproduce the references.
    floors: dict[str, float] = field(default_factory=dict)
    tiling_db: float | None = None  # if it cannot be tiled exactly: small tiles against the whole
    random_weights: bool = False
    colour: str = CONVENTION
    rewrites: dict[str, int] = field(default_factory=dict)
    references: int = 0
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 of each
    result: str = DENSE  # the tensor that becomes the views
    sizes: str | None = None  # the condition on the frame under which this graph is right
    size: list[int] | None = None  # the only (height, width) at which its stages run, if so
    in_patches: bool = False  # other frames are cut into overlapping patches of that size
    prefix: str = ""  # of this graph's files
    others: list["Manifest"] = field(default_factory=list)  # graphs for other sizes
    tiling_obstacle: str | None = None  # if it cannot be tiled exactly: what is in the way

    @property
    def label(self) -> str:
        return (
            f"{self.name} (RANDOM WEIGHTS: for timing only)" if self.random_weights else self.name
        )

    @property
    def tileable(self) -> bool:
        """A stage in the middle may still take the whole frame, between tiled ones."""
        return None not in (self.stages[0].reach, self.stages[-1].reach)

    def takes_whole_frame(self, stage: int) -> bool:
        return self.stages[stage].reach is None and not self.size

    def takes(self, height: int, width: int) -> bool:
        return holds(self.sizes, *map(self.description.padded, (height, width)))

    def check_shape(self, height: int, width: int) -> None:
        """A model that searches the whole frame looks as far across a sliver as along it. What it
        finds there is rounding, and differs between back ends."""
        longest = max(LONGEST_SLIVER, MAX_ELONGATION * min(height, width))
        if max(height, width) > longest and any(stage.whole_frame_tensors for stage in self.stages):
            raise Error(
                f"{self.name} takes views up to {MAX_ELONGATION} times as long as they are wide, "
                f"and these are {width}x{height}. Cut them shorter."
            )

    def channels_last_tensors(self) -> set[str]:
        """The features between stages, for a back end that convolves in channels-last."""
        # Keep NCHW around a patch search or a whole-frame warp, which are slower in channels-last.
        if any(stage.per_view_tensors or stage.whole_frame_tensors for stage in self.stages):
            return set()
        read = {name for stage in self.stages for name in stage.inputs} - {VIEWS, SHARE}
        return {name for name in read if self.tensors[name].kind == "planar"}

    def unrefined(self) -> "Manifest":
        """Without the last stage, for a model that has a preview."""
        assert self.description.preview
        tensors = {name: tensor for name, tensor in self.tensors.items() if name != DENSE}
        stages = self.stages[:-1]
        return replace(self, stages=stages, tensors=tensors, result=self.description.preview)

    def inexactly_tiled(self) -> "Manifest":
        others = [other.inexactly_tiled() for other in self.others]
        if self.tileable or self.size:
            return replace(self, others=others)
        stages = [replace(stage, reach=INEXACT_MARGIN) for stage in self.stages]
        return replace(self, stages=stages, others=others)

    def holds_precision(self, precision: Precision) -> bool:
        return precision.name in self.precisions

    @property
    def gpu_precision(self) -> Precision:
        """The one that was named at build time, or else the fastest on a GPU."""
        if self.precision:
            return PRECISIONS[self.precision]
        return next(filter(self.holds_precision, GPU_PRECISIONS))

    def variant(self, precision: Precision, on_gpu: bool) -> Variant:
        """The stages to run. Around its integers, INT8 uses FP16 on a GPU if FP16 passed."""
        if not precision.is_quantised:
            return Variant(precision.name, precision)
        if on_gpu and self.holds_precision(FP16):
            return Variant(f"{precision}_{FP16}", FP16)
        return Variant(precision.name, FP32)

    def stage_file(self, variant: str, index: int) -> str:
        return f"{self.prefix}{variant}_stage{index}.onnx"

    def views_factor(self, stage: int, views: int) -> int:
        """What a stage's costs are multiplied by, for this many views."""
        return views if self.stages[stage].per_view else 1

    def flops(self) -> float:
        """For one pixel position and all views."""
        views = self.description.grid.view_count
        return 2 * sum(
            s.multiply_adds * self.views_factor(i, views) for i, s in enumerate(self.stages)
        )

    def to_json(self) -> str:
        content = json.loads(json.dumps({"format": FORMAT, **asdict(self)}))
        return json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n"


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
        return _from_dict(migrated(content))
    except (ValueError, KeyError, TypeError, AttributeError, SyntaxError) as error:
        raise Error(
            f"The manifest of {where} is damaged or edited ({error}). Copy or build it again."
        ) from error


def _from_dict(content: dict[str, Any]) -> Manifest:
    holds(content.get("sizes"), 1, 1)  # a malformed condition fails here, not on the first frame
    nested: dict[str, Any] = {
        "description": Description.from_dict(content["description"]),
        "tensors": {name: Tensor(**tensor) for name, tensor in content["tensors"].items()},
        "stages": [Stage(**stage) for stage in content["stages"]],
        "others": [_from_dict(other) for other in content.get("others", [])],
    }
    return Manifest(**content | nested)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
