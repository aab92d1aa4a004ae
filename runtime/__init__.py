"""Bundles, the tile planner, the back ends and `Engine`."""
