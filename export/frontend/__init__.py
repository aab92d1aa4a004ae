"""From the model that a user names to a traced graph."""
