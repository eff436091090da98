"""Durable multi-agent workflows on Temporal."""
