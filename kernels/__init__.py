"""CUDA kernels, their launcher, and a NumPy twin of each."""
