"""A step on each row of a list."""
