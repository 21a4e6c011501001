"""The dense, gated and grouped products."""
