"""A few GPUs' rates, and the time that a launch is estimated to take at them."""

from typing import NamedTuple

from lfrt.core.errors import Error
from lfrt.runtime.backends.pytorch.counting import Work

# The share of each rate that a well-written kernel is assumed to reach.
MEMORY_SHARE = 0.85
TENSOR_SHARE = 0.8
ISSUE_SHARE = 0.65
LAUNCH_MS = 0.003  # for a kernel to start and drain, within a CUDA graph
THREADS_A_CYCLE = 128  # a multiprocessor issues four instructions, each for a warp


class Card(NamedTuple):
    """The makers' figures, without sparsity and with FP32 sums. They state no rate for L2, so
    that one is an assumption."""

    architecture: int
    half_tflops: float
    float_tflops: float
    gigabytes_a_second: float
    l2_gigabytes_a_second: float
    processors: int
    gigahertz: float
    shared_kilobytes: int  # that one block may have
    gigabytes: int

    def floor_ms(self, work: Work) -> float:
        """From its traffic and its matrix products alone."""
        return max(work.bytes / self.gigabytes_a_second / 1e6, self._products_ms(work))

    def estimate_ms(self, work: Work) -> float:
        """Memory works beside the multiprocessors, but those wait for their own products."""
        memory = max(
            work.bytes / self.gigabytes_a_second, work.l2_bytes / self.l2_gigabytes_a_second
        )
        issuing = work.instructions / (self.processors * THREADS_A_CYCLE * self.gigahertz)
        computing = self._products_ms(work) / TENSOR_SHARE + issuing / 1e6 / ISSUE_SHARE
        return LAUNCH_MS + max(memory / 1e6 / MEMORY_SHARE, computing)

    def _products_ms(self, work: Work) -> float:
        return work.flops / (self.half_tflops if work.half else self.float_tflops) / 1e9


CARDS = {
    # For the first two, the tensor and memory rates are what one sustains.
    "h100": Card(90, 800, 67, 3000, 5500, 132, 1.755, 227, 80),
    "h200": Card(90, 790, 67, 4300, 5500, 132, 1.755, 227, 141),
    "a100": Card(80, 312, 19.5, 2039, 4000, 108, 1.41, 163, 80),
    "l4": Card(89, 121, 30, 300, 1800, 58, 2.04, 99, 24),
    "rtx4090": Card(89, 165, 83, 1008, 5000, 128, 2.52, 99, 24),
    "t4": Card(75, 65, 8.1, 320, 1200, 40, 1.59, 64, 16),
}


def card_named(name: str) -> Card:
    if name.lower() not in CARDS:
        raise Error(f"lfrt has no figures for the GPU {name!r}. Choose from {', '.join(CARDS)}.")
    return CARDS[name.lower()]
