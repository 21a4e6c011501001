"""Fused models pickled by version 0.1.0 call `new_instance` by this path."""

from .._model.classes import new_instance

__all__ = ["new_instance"]
