"""Light-field arrays: layouts, colour, files, metrics and errors."""
