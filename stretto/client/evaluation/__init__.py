"""Scoring a step on cases, and tuning a cascade's thresholds."""
