"""How threads share a kernel's tasks, and wait for each other without going to sleep.

Each thread has a `seat`: the address of its number, the count of threads, and the address of the
`board` that they all use. The board has a cache line for each field, and then one for each thread.
"""

from numba.extending import register_jitable

from lfrt.kernels.cpu_compiler import INLINED, cpu_kernel
from lfrt.kernels.layers import simd
from lfrt.kernels.layers.jobs import VECTOR_BYTES

POSTED, STARTED, FINISHED, COUNTERS = range(4)  # the board's lines
SPINS = 2_000_000  # about half a millisecond, which spans the small steps that one thread takes


@register_jitable(**INLINED)
def take_task(seat, total):
    """One that no other thread gets, or `total` if none is left.

    A thread first works through a share of its own, whose pixels its cache still holds from the
    layer before. Then it helps with the others' shares.
    """
    thread, threads, board = (
        simd.load_address(seat),
        simd.load_address(seat + 8),
        simd.load_address(seat + 16),
    )
    if thread == 0:  # it has now let go of the GIL, so the others can start without waiting for it
        posted = simd.load_address(board + POSTED * VECTOR_BYTES)
        simd.store_address(board + STARTED * VECTOR_BYTES, posted)
    for offset in range(threads):
        share = (thread + offset) % threads
        task = total * share // threads + simd.count_up(board + (COUNTERS + share) * VECTOR_BYTES)
        if task < total * (share + 1) // threads:
            return task
    return total


@cpu_kernel
def spin_until(board: int, line: int, least: int, has_finished: bool) -> bool:
    """Whether that line reached `least` soon. A thread may first report a kernel as finished."""
    if has_finished:
        simd.count_up(board + FINISHED * VECTOR_BYTES)
    spins = 0
    while spins < SPINS and simd.load_shared(board + line * VECTOR_BYTES) < least:
        spins += 1
    return spins < SPINS
