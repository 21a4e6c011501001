"""The grouped product of mixtures of experts."""
