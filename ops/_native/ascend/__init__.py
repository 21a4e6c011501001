"""The Ascend backend's Python side: what AscendBackend in ops/_native/backends.py calls."""

from .binding import device_count, load
from .product import matmul
from .vector import elementwise

__all__ = ["device_count", "elementwise", "load", "matmul"]
