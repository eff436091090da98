"""Starting, following and resuming runs."""
