"""Fast, checked engines for light-field networks.

views = lfrt.read("scene/")
with lfrt.load() as engine:
    lfrt.write("out/", engine(views[::6, ::6]))
"""

import importlib
from typing import TYPE_CHECKING, Any

from lfrt.core.errors import Error
from lfrt.runtime.engine import Engine
from lfrt.runtime.loading import load
from lfrt.runtime.stats import Stats

if TYPE_CHECKING:
    from lfrt.core.io.files import read
    from lfrt.core.io.writing import write

__all__ = ["Engine", "Error", "Stats", "load", "read", "write"]
__version__ = "0.1.0"

# A camera loop needs neither, and their image libraries are slow to import.
_ON_FIRST_USE = {"read": "lfrt.core.io.files", "write": "lfrt.core.io.writing"}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'lfrt' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
