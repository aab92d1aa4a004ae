"""The first step of every frame: from what the caller has, to pixels of a known scale."""
