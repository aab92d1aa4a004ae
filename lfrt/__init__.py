"""Fast, checked engines for light-field networks.

views = lfrt.read("scene/")
with lfrt.load() as engine:
    lfrt.write("out/", engine(views[::6, ::6]))
"""

from lfcore.errors import Error
from lfcore.files import read
from lfcore.writing import write
from runtime.engine import Engine
from runtime.loading import load
from runtime.stats import Stats

__all__ = ["Engine", "Error", "Stats", "load", "read", "write"]
__version__ = "0.1.0"
