"""Generated light fields, for training and for checks."""
