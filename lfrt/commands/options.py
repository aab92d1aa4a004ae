"""Options that several commands share."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from lfrt.core import terminal
from lfrt.core.io.files import ImageLayout
from lfrt.core.orientation import NAMED
from lfrt.runtime.backends.table import BACKENDS
from lfrt.runtime.bundle.folder import DEFAULT_MODEL, ROW_MODEL
from lfrt.runtime.engine import Engine
from lfrt.settings import DisplayOptions, EngineOptions, InputOptions, ViewOptions

Json = terminal.Json

# What runs.
Model = Annotated[str | None, Option(help=f"A bundle or a shipped name. Default: {DEFAULT_MODEL}.")]
Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        help=f"A bundle or a shipped name; several are a chain. Default: {DEFAULT_MODEL}, or "
        f"{ROW_MODEL} for a row.",
    ),
]
Backend = Annotated[str, Option(help=f"auto, {', '.join(BACKENDS)}.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the fastest.")]
Precision = Annotated[
    str | None, Option(help="fp32, fp16, bf16 or int8. Default: the fastest that passed its gate.")
]
Tile = Annotated[
    int | None, Option(help="Side of a tile's interior. It never changes the picture.")
]
MemoryLimit = Annotated[
    str | None, Option(help="As in 2GB. It covers all but the input and the result.")
]
AcceptTilingError = Annotated[
    bool, Option("--accept-tiling-error", help="Tile a network that cannot be tiled exactly.")
]
Tiling = Annotated[
    Literal["exact", "paper"], Option(help="paper: the published 128-pixel tiles at stride 64.")
]
Size = Annotated[
    str | None, Option(help="Of each input view, as WIDTHxHEIGHT. Default: what makes 512x512.")
]

# What is read.
Layout = Annotated[ImageLayout | None, Option(help="Of an input that is a single image.")]
Grid = Annotated[str | None, Option(help="Views of the input, as ROWSxCOLUMNS.")]
Key = Annotated[str | None, Option(help="Which array of a .mat, .h5 or .npz file.")]
Orientation = Annotated[str, Option(help=f"auto, {', '.join(NAMED)}, or order-0132.")]
Bits = Annotated[int | None, Option(min=1, max=16, help="The pixels' true depth. Default: found.")]
RigChoice = Annotated[
    str, Option(help="A file from `lfrt align`, none, or auto: correct cameras that disagree.")
]

# What is written.
Select = Annotated[list[str] | None, Option(help="Only these views, as in --select 3,0 3,6.")]
Views = Annotated[
    str | None, Option(help="The result's grid, from the first camera to the last, as in 1x7.")
]
Span = Annotated[float, Option(help="Widens or narrows that stretch about its middle.")]
Force = Annotated[bool, Option("--force", help="Write the views even if the cameras do not match.")]
ImageFormat = Annotated[str, Option(help="Of the images written: png, tif, bmp or jpg.")]
MaxSide = Annotated[
    int | None, Option(min=8, help="Shrink the input first, to at most this many pixels a side.")
]

# How it is shown.
Focus = Annotated[
    float | None,
    Option(help="The disparity in focus, in pixels for each view. Default: the middle."),
]
FocusAt = Annotated[
    str | None, Option(metavar="X,Y", help="Focus on this pixel of the central view.")
]
Aperture = Annotated[
    float | None, Option(help="Of a refocused picture, as a share of the views' span. Default: 1.")
]
Near = Annotated[
    int | None,
    Option(help="1 or -1: the sign of the disparity toward the cameras. Default: found."),
]
Tiles = Annotated[str | None, Option(help="A quilt's COLUMNSxROWS. Default: 8x6.")]
Aspect = Annotated[
    float | None, Option(help="A quilt's tile, as its width over its height. Default: a view's.")
]

# A PyTorch module.
Baseline = Annotated[
    str | None,
    Option(
        "--source",
        help="The PyTorch module, as `lfrt build` names it. lfrt finds its own networks.",
    ),
]
Weights = Annotated[Path | None, Option(help="The checkpoint for FILE.py:NAME.")]
Trust = Annotated[
    bool, Option("--trust-checkpoint", help="Unpickle the checkpoint fully. That can run code.")
]
Arguments = Annotated[
    list[str] | None,
    Option("--arg", help="NAME=VALUE, for the module's constructor or BasicLFSR's `args`."),
]
Check = Annotated[
    list[Path] | None, Option(help="Compare on these light fields too, at their full size.")
]


# A command that takes one of these records gets an option for each of its fields.
GROUPS: dict[type, dict[str, object]] = {
    EngineOptions: {
        "backend": Backend,
        "device": Device,
        "precision": Precision,
        "tile": Tile,
        "memory_limit": MemoryLimit,
        "accept_tiling_error": AcceptTilingError,
        "bits": Bits,
    },
    InputOptions: {"layout": Layout, "grid": Grid, "key": Key, "orientation": Orientation},
    ViewOptions: {"views": Views, "span": Span, "max_side": MaxSide},
    DisplayOptions: {
        "focus": Focus,
        "focus_at": FocusAt,
        "aperture": Aperture,
        "near": Near,
        "quilt": Tiles,
        "aspect": Aspect,
    },
}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer needs it, which has no way to share a group of options."""
    parameters: list[Parameter] = []
    groups: dict[str, type] = {}
    for name, parameter in signature(command).parameters.items():
        group = parameter.annotation
        if not (isinstance(group, type) and group in GROUPS):
            parameters.append(parameter)
            continue
        groups[name] = group
        for field, option in GROUPS[group].items():
            default = getattr(group, field)
            parameters.append(parameter.replace(name=field, default=default, annotation=option))

    def run(**options: object) -> None:
        for name, group in groups.items():
            options[name] = group(**{field: options.pop(field) for field in GROUPS[group]})
        command(**options)

    run.__doc__ = command.__doc__
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


def describe(engine: Engine) -> dict[str, Any]:
    """What really ran."""
    return {
        "model": engine.manifest.name,
        "random_weights": engine.manifest.random_weights,
        "backend": engine.backend,
        "device": engine.device,
        "gpu": engine.gpu_name,
        "precision": engine.precision,
    }
