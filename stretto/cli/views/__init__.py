"""Ways to show a run, all made from its events."""
