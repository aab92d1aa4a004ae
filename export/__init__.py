"""From a trained network to a checked bundle: trace, rewrite, split, gate."""
