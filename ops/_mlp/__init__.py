"""ops.mlp: runs of narrow Linear layers in one kernel."""
