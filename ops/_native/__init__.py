"""Loads the backends, and decides which serves a device."""
