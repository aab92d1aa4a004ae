"""The libraries that execute a bundle's stages."""
