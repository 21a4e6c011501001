"""Classes that stand in for another: they compute what it does, by other means."""

from typing import Any

Sites = frozenset[tuple[str, str]]  # where a stand-in differs: a method's name, and a key for the place in it

# The sites that replace the whole of a forward, and one that marks a class as a thin wrapper of an activation.
SEQUENTIAL, ALONE, WRAPPER = ("forward", "sequential"), ("forward", "alone"), ("forward", "wrapper")


def mark(kind: Any, sites: Sites) -> Any:
    """Declares the class a stand-in for its base."""
    kind._fusedops_stand_in, kind._fusedops_sites = kind, sites
    return kind


def original(kind: Any) -> Any:
    """The class that `kind` stands in for, or itself. A subclass of a stand-in is not one."""
    is_stand_in = getattr(kind, "_fusedops_stand_in", None) is kind
    return kind.__base__ if is_stand_in else kind


def replaced_forward(kind: Any) -> Any:
    """The forward method that the class has, or had before it or an ancestor became a stand-in."""
    return original(getattr(kind, "_fusedops_stand_in", kind)).forward


def sites_of(module: Any) -> Sites:
    return getattr(type(module), "_fusedops_sites", frozenset())
