"""Deterministic code: the run, a file per shape, and the agent loop."""
