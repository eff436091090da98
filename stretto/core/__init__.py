"""Definitions, results, events, errors and settings. Imports no other part of Stretto."""
