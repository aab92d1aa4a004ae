"""Where a frame's work happens, and how pixels get there and back."""
