"""Reading what runs have recorded."""
