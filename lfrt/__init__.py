"""Fast, checked engines for light-field networks.

views = lfrt.read("scene/")
with lfrt.load() as engine:
    lfrt.write("out/", engine(views[::6, ::6]))
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from lfrt.core.errors import Error, require_exporter
from lfrt.core.version import VERSION

if TYPE_CHECKING:
    from lfrt import layouts as layouts
    from lfrt.core.display.quilts import quilt as quilt
    from lfrt.core.display.refocusing import refocus as refocus
    from lfrt.core.io.files import read as read
    from lfrt.core.io.writing import write as write
    from lfrt.core.rig import Rig as Rig
    from lfrt.export.build import build as build
    from lfrt.model import Description as Description
    from lfrt.model import Part as Part
    from lfrt.model import Port as Port
    from lfrt.model import Watch as Watch
    from lfrt.runtime.engine import Engine as Engine
    from lfrt.runtime.loading import load as load
    from lfrt.runtime.stats import Stats as Stats

__version__ = VERSION

# As it is imported, ONNX Runtime stores a device id and queues telemetry, unless this is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each is imported on first use, so that a camera loop never waits for the exporter's libraries.
_HOMES = {
    "core.display.quilts": ("quilt",),
    "core.display.refocusing": ("refocus",),
    "core.io.files": ("read",),
    "core.io.writing": ("write",),
    "core.rig": ("Rig",),
    "export.build": ("build",),
    "model": ("Description", "Part", "Port", "Watch"),
    "runtime.engine": ("Engine",),
    "runtime.loading": ("load",),
    "runtime.stats": ("Stats",),
}
__all__ = [
    "Description",
    "Engine",
    "Error",
    "Part",
    "Port",
    "Rig",
    "Stats",
    "Watch",
    "layouts",
    "load",
    "quilt",
    "read",
    "refocus",
    "write",
]


def __getattr__(name: str) -> Any:
    if name in ("layouts", "testing"):
        return importlib.import_module(f"lfrt.{name}")
    if name == "build":
        require_exporter()
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"lfrt.{home}"), name)
    raise AttributeError(f"module 'lfrt' has no attribute {name!r}")
