"""Users' functions: their registry, signatures, types and fingerprints."""
