"""The description of a model. It is all that the exporter and the runtime know about one."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from lfrt.core.errors import Error
from lfrt.core.layouts import captured_indices

Colour = Literal["luma", "rgb", "ycbcr", "map"]

# Tensors that the runtime provides or expects under a fixed name.
VIEWS = "views"  # (cameras, planes, H, W)
POSITIONS = "positions"  # (views wanted, 2): row and column on the output grid
DENSE = "dense"  # the result: (OUT² or views wanted, planes·scale², H, W)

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
    layout: str = "mosaic"  # a name in LAYOUTS, or an einops pattern over b, c, u, v, h and w
    colour: Colour = "luma"  # a map, such as disparity, is neither clipped nor rounded
    range: float = 1  # the value of white
    scale: int = 1  # of a further input image: how many times larger than a view it is
    key: str | int | None = None  # of an output: its place in a dict or tuple

    @property
    def pattern(self) -> str:
        return LAYOUTS.get(self.layout, self.layout)

    @property
    def channels(self) -> int:
        return 3 if self.colour in ("rgb", "ycbcr") else 1


@dataclass(frozen=True)
class Watch:
    """A mean over the frame that the module returns, and that `Engine.stats` reports."""

    name: str
    limit: float  # a frame above it counts as out of range
    key: str | int | None = None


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

    views_in: int = 2
    views_out: int = 7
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

    def __post_init__(self) -> None:
        if min(self.views_in, self.views_out, self.scale, self.multiple) < 1:
            raise Error("Views and scale are at least 1.")
        if self.outputs[0].colour != "map" and self.views_out > 1:
            captured_indices(self.views_in, self.views_out)
        if (self.inputs[0].name, self.outputs[0].name) != (VIEWS, DENSE):
            raise Error(f"Name the first input {VIEWS!r}, and the first output {DENSE!r}.")

    @classmethod
    def of(
        cls,
        layout: str = "mosaic",
        views: tuple[int, int] = (2, 7),
        scale: int = 1,
        colour: Colour = "luma",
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
        return cls(**content | nested)

    @property
    def planes(self) -> int:
        """Of the stages' input: 1 is luma, and 3 is YCbCr."""
        return max(port.channels for port in (*self.inputs, *self.outputs))

    @property
    def cameras(self) -> int:
        """A further image counts too, as one camera for each pixel of a cell."""
        return self.views_in**2 + sum(port.scale**2 for port in self.inputs[1:])

    @property
    def grid(self) -> int:
        """The views a side of a scene that holds both the input and the result."""
        return max(self.views_in, self.views_out)

    @property
    def makes_map(self) -> bool:
        return self.outputs[0].colour == "map"

    def padded(self, side: int) -> int:
        return -(-side // self.multiple) * self.multiple
