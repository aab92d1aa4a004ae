"""lfrt's own CPU kernels as a back end. They convolve with fewer multiplications than a library.

`lowering` turns a stage into steps, and `backend` runs those. Data movement is no step at all: it
only changes a tensor's `Addresses`. Any other node goes one of four ways.

- `layers` and `narrow` take convolutions, with whatever `fusion` can apply to their results.
- `features` takes arithmetic on tensors that have many channels.
- `planar` takes arithmetic on single pictures, and gathers it into `programs`.
- `pieces` hands the rest to OpenVINO or ONNX Runtime.
"""
