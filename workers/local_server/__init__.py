"""The Temporal server that Stretto starts when no cluster is configured."""
