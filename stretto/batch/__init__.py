"""One run over a file of rows: reading them, and writing the results as they come."""
