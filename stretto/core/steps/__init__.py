"""The builders that users call, a file for each shape."""
