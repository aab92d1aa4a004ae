"""A bundle on disk: its manifest, files and gates."""
