"""Calls that stay in the worker: users' functions, skills, and a pool's next agent."""
