"""The worker, the plugin and the local Temporal server."""
