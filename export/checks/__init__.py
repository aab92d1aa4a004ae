"""Comparisons of a bundle with its source."""
