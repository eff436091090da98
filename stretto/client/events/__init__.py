"""A run's events, from its histories and its calls in progress."""
