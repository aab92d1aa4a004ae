"""The graph split into stages, with the reach and cost of each."""
