"""Reading a run's calls, trying a change on a copy of it, and comparing the two."""
