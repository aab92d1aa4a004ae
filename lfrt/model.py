"""The description of a model. It is all that the exporter and the runtime know about one."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from lfrt.core.errors import Error
from lfrt.core.grid import Grid, GridShape, holds_shape

ColourKind = Literal["luma", "rgb", "ycbcr", "map"]

# Tensors that the runtime provides or expects under a fixed name.
VIEWS = "views"  # (cameras, planes, H, W)
POSITIONS = "positions"  # (views wanted, 2): row and column on the output grid
DENSE = "dense"  # the result: (OUT² or views wanted, planes·scale², H, W)
# Maps that the runtime finds for a stereo pair, if a model takes them: each camera's disparity,
# where that is sure, and the sign toward the cameras.
MATCHES = ("first_disparity", "second_disparity", "first_is_sure", "second_is_sure", "near_sign")

LAYOUTS = {
    "mosaic": "b c (u h) (v w)",
    "macpi": "b c (h u) (w v)",
    "stack": "b (u v c) h w",
    "batch": "(b u v) c h w",
}


@dataclass(frozen=True)
class Port:
    """A tensor that the module takes or returns."""

    name: str
    # A name in LAYOUTS, or an einops pattern over b, c, u, v, h and w. In a result, n in place of
    # u and v stands for the new views alone, row by row.
    layout: str = "mosaic"
    colour: ColourKind = "luma"  # a map, such as disparity, is neither clipped nor rounded
    range: float = 1  # the value of white, or the span of a map on a usual scene
    scale: int = 1  # of a further input image: how many times larger than a view it is
    key: str | int | None = None  # of an output: its place in a dict or tuple

    @property
    def pattern(self) -> str:
        return LAYOUTS.get(self.layout, self.layout)

    @property
    def channels(self) -> int:
        return 3 if self.colour in ("rgb", "ycbcr") else 1


@dataclass(frozen=True)
class Constant:
    """An argument of `forward` that is the same for every frame."""

    name: str
    value: Any = field(hash=False)  # numbers, lists or text, as JSON has them
    # With "plane", a number fills a (1, 1, H, W) tensor, as a denoiser's noise level does.
    form: Literal["python", "tensor", "plane"] = "python"


@dataclass(frozen=True)
class Watch:
    """A mean over the frame that the module returns, and that `Engine.stats` reports."""

    name: str
    limit: float  # a frame above it counts as out of range
    key: str | int | None = None
    precision: str | None = None  # the only one in which it matters, if so


@dataclass(frozen=True)
class Part:
    """A method of the module that is traced on its own. Its tensors are (N, C, H, W)."""

    method: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # In pixels of the input views. None: it takes the whole frame at once.
    reach: int | Literal["derived"] | None = "derived"
    per_view: bool = False  # it runs for a few views of its first input at a time
    shared_reach: int = 0  # of a per-view part's work on its other inputs, which is done once
    whole: tuple[int, ...] = ()  # the inputs, by index, that it may read anywhere in the frame
    kernel: str | None = None  # a kernel of lfrt's that computes the same


@dataclass(frozen=True)
class Description:
    """The first input is the views, and the first output is the result."""

    views_in: int | GridShape = 2  # rows and columns, or the side of a square
    views_out: int | GridShape = 7
    scale: int = 1
    inputs: tuple[Port, ...] = (Port(VIEWS),)
    outputs: tuple[Port, ...] = (Port(DENSE),)
    takes_positions: bool = False  # its last argument is the positions of the views to make
    parts: tuple[Part, ...] = ()  # without any, `forward` is traced whole
    watches: tuple[Watch, ...] = ()
    multiple: int = 1  # of the sides that it takes; frames are extended by their edge to fit
    # A brighter frame only gives a brighter result, so dark frames may be brightened for it.
    scales_with_exposure: bool = False
    preview: str | None = None  # a tensor that is the result before the last part refines it
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # of its constructor
    camera_places: tuple[int, ...] = ()  # on the result's axes, if not evenly from end to end
    each_view: bool = False  # it takes one picture, and is run on every view of any grid
    constants: tuple[Constant, ...] = ()

    def __post_init__(self) -> None:
        if min(self.grid.view_count, self.scale, self.multiple) < 1:
            raise Error("Views and scale are at least 1.")
        if self.each_view and (self.grid.adds_views or self.inputs[1:]):
            raise Error("A network that runs on each view takes one picture, and makes one.")
        if (self.inputs[0].name, self.outputs[0].name) != (VIEWS, DENSE):
            raise Error(f"Name the first input {VIEWS!r}, and the first output {DENSE!r}.")

    @classmethod
    def of(
        cls,
        layout: str = "mosaic",
        views: tuple[int | GridShape, int | GridShape] = (2, 7),
        scale: int = 1,
        colour: ColourKind = "luma",
        range: float = 1,
    ) -> Self:
        """One light field in and one out, in the same form."""
        given, made = (Port(name, layout, colour, range) for name in (VIEWS, DENSE))
        return cls(*views, scale, (given,), (made,))

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        def frozen(item: dict[str, Any]) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in item.items()}

        kinds = {"inputs": Port, "outputs": Port, "parts": Part, "watches": Watch}
        nested: dict[str, Any] = {
            n: tuple(kind(**frozen(i)) for i in content[n]) for n, kind in kinds.items()
        }
        nested["constants"] = tuple(Constant(**each) for each in content.get("constants", ()))
        return cls(**frozen(content) | nested)

    @property
    def planes(self) -> int:
        """Of the stages' input: 1 is luma, and 3 is YCbCr."""
        return max(port.channels for port in (*self.inputs, *self.outputs))

    @property
    def cameras(self) -> int:
        """A further image counts too, as one camera for each pixel of a cell."""
        return self.grid.camera_count + sum(port.scale**2 for port in self.inputs[1:])

    @property
    def of_the_module(self) -> Self:
        """Without the watches that a build has added."""
        return replace(self, watches=tuple(each for each in self.watches if not each.precision))

    @property
    def is_matched(self) -> bool:
        """Whether it takes the `MATCHES`."""
        return set(MATCHES) <= {port.name for port in self.inputs}

    @property
    def given_inputs(self) -> list[Port]:
        """The further ones that a caller passes."""
        return [port for port in self.further_inputs if port.name not in MATCHES]

    @property
    def beyond(self) -> float:
        """How far outside its cameras a view may stand, in baselines."""
        return 0.5 if self.is_matched else 0

    def spans(self, cameras: GridShape) -> bool:
        """Whether it runs on these cameras, by making each view from those around it."""
        own = self.grid.cameras
        is_alike = all(
            (ours > 1) == (theirs > 1) for ours, theirs in zip(own, cameras, strict=True)
        )
        is_dense = own[0] > 1 and holds_shape(cameras, self.grid.scene)
        fits = self.takes_positions and max(own) == 2 and not self.given_inputs
        return fits and is_alike and not is_dense

    @property
    def further_inputs(self) -> list[Port]:
        """In the order in which they follow the cameras: pictures, and then maps."""
        return sorted(self.inputs[1:], key=lambda port: port.colour == "map")

    @cached_property
    def grid(self) -> Grid:
        return Grid.of(self.views_in, self.views_out, self.camera_places)

    def on(self, stored: GridShape) -> Self:
        """For an input with this many views. That matters only to a model for each view."""
        return replace(self, views_in=stored, views_out=stored) if self.each_view else self

    @property
    def makes_map(self) -> bool:
        return self.outputs[0].colour == "map"

    @property
    def makes_disparity(self) -> bool:
        return any(port.name == "disparity" for port in self.outputs[1:])

    def padded(self, side: int) -> int:
        return -(-side // self.multiple) * self.multiple
