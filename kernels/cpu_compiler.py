"""Numba's compiler, with its machine code kept in lfrt's cache.

Numba's own cache lies beside the source, fails where that is read-only or damaged, and does not
notice a change to a function from another file. lfrt's cache has none of those faults.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from lfrt.core import cache as stored
from lfrt.core import view_weights

Function = TypeVar("Function", bound=Callable[..., Any])

SUFFIX = ".numba"
# All but the assumption that numbers are finite, which would hide a NaN from the caller.
FAST_MATH = {"arcp", "contract", "afn", "reassoc", "nsz"}
INLINED = {"fastmath": FAST_MATH, "forceinline": True, "error_model": "numpy"}


def cpu_kernel(function: Function) -> Function:
    """It is compiled on first use, allocates nothing, and releases the GIL."""
    compiled = numba.njit(nogil=True, fastmath=FAST_MATH, error_model="numpy", _nrt=False)(function)
    compiled._cache = _MachineCodeCache(f"{function.__module__}.{function.__qualname__}")
    return cast(Function, compiled)


@cache
def _source_digest() -> str:
    sources = [*sorted(Path(__file__).parent.rglob("*.py")), Path(view_weights.__file__)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


class _MachineCodeCache(NullCache):  # type: ignore[misc]
    def __init__(self, kernel: str) -> None:
        self._kernel = kernel

    def _key(self, signature: object, context: Any) -> stored.Key:
        return {
            "kernel": self._kernel,
            "arguments": str(signature),
            "source": _source_digest(),
            "numba": numba.__version__,
            "python": sys.version,
            "cpu": context.codegen().magic_tuple(),
        }

    def load_overload(self, signature: object, context: Any) -> Any:
        data = stored.lookup(stored.cache_folder(), self._key(signature, context), SUFFIX)
        if data is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(data))

    def save_overload(self, signature: object, result: Any) -> None:
        stored.replace(self._key(signature, result.target_context), SUFFIX, dumps(result._reduce()))
