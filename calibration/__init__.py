"""INT8: ranges, rounding, sensitivity, fine-tuning and Q/DQ placement."""
