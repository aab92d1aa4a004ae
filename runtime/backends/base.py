"""What the runtime needs of a back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lfrt.core.errors import Error, OutOfMemoryError, brief
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.tiling.planner import Appetite

Program = Callable[[], object]
Tensors = Mapping[str, Any]

ALLOCATION_FAILURES = ("out of memory", "failed to allocate", "bad_alloc", "can't allocate")


class Backend:
    """One that cannot start raises `Error`."""

    name: str
    channels_last = False  # how it likes the features between stages
    appetite = Appetite()

    def __init__(self, bundle: Bundle, precision: str, device: Device) -> None:
        self.precision, self.device = precision, device
        variant = bundle.manifest.variant(precision, isinstance(device, Cuda))
        self.half = variant.endswith("fp16")  # the features between stages are then float16
        self.models = bundle.stages(variant)

    def bound(self, stages: Sequence[Tensors]) -> AbstractContextManager[list[Program]]:
        """A program for each stage, which reads and writes these very arrays."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @contextmanager
    def failures_as_errors(self) -> Iterator[None]:
        """The libraries have no common exception type, and report memory only in words."""
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            if any(words in str(error).lower() for words in ALLOCATION_FAILURES):
                raise OutOfMemoryError(f"{self.name} is out of memory.") from error
            raise Error(
                f"{self.name} failed ({brief(error)}). Check that the model takes views of this "
                "size, or choose another back end."
            ) from error
