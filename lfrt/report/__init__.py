"""One HTML page that shows what a model made of a scene."""
