"""The one exception type that users see."""

import importlib
import re
from collections.abc import Sequence
from types import ModuleType

EXPORTER_MODULES = ("torch", "onnx", "onnxscript", "einops", "safetensors")
SOURCE_PLACE = r"(Exception from|Check .* failed at) \S+:\d+:?$|While validating "


class Error(Exception):
    """Something a user can cause and mend. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str, choices: Sequence[str] = ()) -> None:
        """Each of the `choices` gets a line of its own."""
        super().__init__("\n  ".join([" ".join(message.split()), *choices]))


class OutOfMemoryError(Error):
    """A device or back end could not allocate what the work needs."""


class AbsentError(Error):
    """A library or a hardware feature is simply not there, which `auto` need not mention."""


def brief(error: BaseException, limit: int = 240) -> str:
    """The line of another library's exception that holds its cause, to quote inside ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # OpenVINO starts with the places in its source that the exception passed through.
    lines = [line for line in lines if not re.match(SOURCE_PLACE, line)] or lines
    return (lines[0] if lines else type(error).__name__)[:limit].rstrip(". ")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
        raise (AbsentError if missing else Error)(
            f"{purpose} needs {module}, which does not import ({brief(error)}). "
            f"Run `pip install '.[{extra}]'` in the lfrt checkout."
        ) from error


def require_exporter() -> None:
    for module in EXPORTER_MODULES:
        require(module, "export", "This")
