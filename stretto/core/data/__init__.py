"""Values, files, results, usage, errors, limits and settings."""
