"""The CPU kernels of the numba back end: convolutions, and the arithmetic between them."""
