"""FP16, BF16 and INT8 stages, each behind its gate."""
