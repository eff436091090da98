"""`stretto eval` and `stretto tune`, and how their findings are shown."""
