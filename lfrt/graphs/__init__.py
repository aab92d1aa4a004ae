"""ONNX graphs, as the exporter and the back ends that take stages apart both need them."""
