"""The tracer. It runs a module on tensors that have no pixels, and whose sides are symbols.

`tape` writes down each operator, and works out constants on the spot. PyTorch notes what the code
assumes of the symbols, and `sides` turns that into the condition under which the trace holds.
`translation` makes ONNX of it, through onnxscript's library of PyTorch's operators.

As in PyTorch's own annotations, a length that is typed `int` may be a symbol while it is traced.
"""
