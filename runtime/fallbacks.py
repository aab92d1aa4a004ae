"""Every speed-up is optional. One that fails gives way to a simpler form, with one warning."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lfrt.core.errors import Error, OutOfMemoryError, brief

log = logging.getLogger("lfrt")

Runner = Callable[[], object]

CUDA_GRAPHS = "CUDA graphs"
ALLOCATION_FAILURES = (
    "out of memory",
    "outofmemory",
    "failed to allocate",
    "bad_alloc",
    "can't allocate",
)


class KernelError(Error):
    """A kernel that stands in for a stage cannot run. The stage's own graph still can."""


def is_out_of_memory(error: BaseException | str) -> bool:
    """The libraries have no common exception type, and report memory only in words."""
    if isinstance(error, OutOfMemoryError | MemoryError):
        return True
    return any(words in str(error).lower() for words in ALLOCATION_FAILURES)


class Fallbacks:
    """One engine's. A speed-up that fails in every stage is still named only once."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def warn(self, speed_up: str, cause: str) -> None:
        if speed_up not in self._named:
            self._named.add(speed_up)
            log.warning("lfrt runs without %s, and so is slower: %s.", speed_up, cause)

    @contextmanager
    def attempt(self, speed_up: str) -> Iterator[None]:
        """A failure ends the block. A lack of memory is passed on, since smaller tiles mend it."""
        try:
            yield
        except Exception as error:  # compilers and drivers raise many kinds
            if is_out_of_memory(error):
                raise
            self.warn(speed_up, brief(error))

    def guarded(self, speed_up: str, fast: Runner, simple: Runner) -> Runner:
        """It runs `fast` until that fails, and `simple` from that run on."""
        has_failed = False

        def run() -> object:
            nonlocal has_failed
            if not has_failed:
                with self.attempt(speed_up):
                    return fast()
                has_failed = True
            return simple()

        return run
