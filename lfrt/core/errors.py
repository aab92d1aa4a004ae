"""The one exception type that users see."""

import importlib
from types import ModuleType


class Error(Exception):
    """Something a user can cause and mend. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class OutOfMemoryError(Error):
    """A device or back end could not allocate what the work needs."""


def brief(error: BaseException, limit: int = 240) -> str:
    """The first line of another library's exception, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return (lines[0] if lines else type(error).__name__)[:limit].rstrip(". ")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module}, which does not import ({brief(error)}). "
            f"Run `pip install '.[{extra}]'` in the lfrt checkout."
        ) from error
