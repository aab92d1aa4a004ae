"""A quick tracer that follows plain Python, and learns how a module depends on the frame's size.

The module runs on tensors that hold no pixels, at a few sizes. Whatever does not depend on the
picture or the size is computed as it is met. Each number that varies is fitted as a function of
the sides, and each comparison of a size becomes a condition on them.
"""
