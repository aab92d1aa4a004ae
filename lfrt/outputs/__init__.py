"""The forms in which `run` and `batch` write a scene or a take."""
