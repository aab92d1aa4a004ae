"""How the last stage's views become the caller's pixels: by its graph and a scatter, or by a
kernel that does both."""

from lfrt.runtime.output.base import StageKernel
from lfrt.runtime.output.views import PairKernel, ViewsKernel

# By the name that a model's description gives to its last part.
KERNELS: dict[str, type[StageKernel]] = {"views": ViewsKernel, "pair": PairKernel}
