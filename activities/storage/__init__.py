"""The blob store, in a folder or a bucket."""
