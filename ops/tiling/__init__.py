"""In a checkout, finds `ops.tiling` in the top-level folder. A wheel has that folder here instead of this file."""

from importlib import import_module
from pathlib import Path
from typing import Any

__path__ = [str(Path(__file__).parents[2] / "tiling")]
_package = import_module(".__init__", __name__)
__all__ = _package.__all__


def __getattr__(name: str) -> Any:
    return getattr(_package, name)
