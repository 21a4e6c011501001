"""The path that fused models pickled by version 0.1.0 name."""
