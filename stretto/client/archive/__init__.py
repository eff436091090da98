"""Exporting and deleting runs."""
