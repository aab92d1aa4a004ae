import pytest

import lfrt
from lfrt.runtime.backends.table import ON_CPU, ON_GPU

PLACES = [
    *(pytest.param((name, "cpu"), id=f"{name}-cpu") for name in ON_CPU),
    *(pytest.param((name, "cuda"), id=f"{name}-cuda", marks=pytest.mark.gpu) for name in ON_GPU),
]
NOT_INSTALLED = (
    "does not import",
    "has no CUDA provider",
    "sees no GPU",
    "does not run BF16",
    "no BF16 instr",
    "on this CPU",
)


@pytest.fixture(params=PLACES)
def load(request):
    """`lfrt.load` on each back end and device in turn."""
    backend, device = request.param

    def load(model, **settings):
        try:
            return lfrt.load(model, backend=backend, device=device, compile=False, **settings)
        except lfrt.Error as error:
            if any(words in str(error) for words in NOT_INSTALLED):
                pytest.skip(str(error))
            raise

    return load
