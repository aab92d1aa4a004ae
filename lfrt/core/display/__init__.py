"""From views to what people look at: loops, quilts, refocused pictures and depth.

Disparity is in pixels for each step between views, as in an engine's maps. A point that moves left
from one view column to the next has a positive one.
"""
