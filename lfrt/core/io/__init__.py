"""Light fields on disk: images, array files and video."""
