"""What the runtime needs of a back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, TypeVar

from lfrt.core.arrays import Array
from lfrt.core.errors import Error, OutOfMemoryError, brief
from lfrt.core.precisions import Precision
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.fallbacks import Fallbacks, Runner, is_out_of_memory
from lfrt.runtime.tiling.planner import MemoryUse

Tensors = Mapping[str, Array]
Result = TypeVar("Result")


class LayerTime(NamedTuple):
    name: str
    milliseconds: float
    bytes: int | None = None  # read and written, where the library tells


class StageError(Error):
    """A back end cannot take one stage, though it may take the others."""

    def __init__(self, message: str, stage: int) -> None:
        super().__init__(message)
        self.stage = stage


class Backend:
    """Runs some of a graph's stages. One that cannot start raises `Error`."""

    name: str
    channels_last = False  # how it likes the features between stages
    memory_use = MemoryUse()

    def __init__(
        self, bundle: Bundle, precision: Precision, device: Device, stages: Sequence[int]
    ) -> None:
        self.bundle = bundle
        self.precision = precision
        self.device = device
        self.stages = stages
        self.fallbacks = Fallbacks()
        self.models = self.read(bundle.manifest.variant(precision, device.gpu is not None).name)

    def read(self, variant: str) -> list[bytes]:
        return [self.bundle.read(self.bundle.manifest.stage_file(variant, i)) for i in self.stages]

    def for_each_stage(self, make: Callable[[int, bytes], Result]) -> list[Result]:
        results = []
        for stage, model in zip(self.stages, self.models, strict=True):
            try:
                with self.failures_as_errors():
                    results.append(make(stage, model))
            except OutOfMemoryError:
                raise
            except Error as error:
                raise StageError(str(error), stage) from error
        return results

    def bound(self, stages: Sequence[Tensors]) -> AbstractContextManager[list[Runner]]:
        """A runner for each stage, which reads and writes these very arrays."""
        raise NotImplementedError

    def would_compile(self) -> bool:
        """Whether the bound stages are large enough to repay a slow compilation."""
        return False

    def speed_up(self, compiling: bool) -> None:
        """Give the bound stages their faster forms. If `compiling`, their arrays hold what a
        real frame leaves in them."""

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        """Each layer or fused kernel of its `index`-th stage, timed in one run."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    @contextmanager
    def failures_as_errors(self) -> Iterator[None]:
        try:
            yield
        except (Error, MemoryError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise OutOfMemoryError(f"{self.name} is out of memory.") from error
            raise Error(
                f"{self.name} failed ({brief(error)}). Check that the model takes views of this "
                "size, or choose another back end."
            ) from error
