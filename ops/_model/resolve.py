"""Works out which objects an expression in a method may stand for, without running any of the model's code."""

import ast
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from .._core.compat import submodules
from .source import Method, owner_of


class Resolver:
    def __init__(self, method: Method, module: nn.Module | None) -> None:
        self._variables = {name: [value] for name, value in method.variables().items()}
        self._variables[owner_of(method.tree)] = [module]
        bound: dict[str, list[Any]] = {}
        for node in ast.walk(method.tree):
            if isinstance(node, ast.For | ast.comprehension):
                pairs = self._loop_variables(node.target, node.iter)
            elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                pairs = [(node.targets[0].id, self.values(node.value))]
            else:
                continue
            for name, values in pairs:
                bound[name] = self._variables[name] = [*bound.get(name, ()), *values]

    def _loop_variables(self, target: ast.expr, source: ast.expr) -> list[tuple[str, list[Any]]]:
        match target, source:
            case ast.Tuple(elts=[_, inner]), ast.Call(func=ast.Name(id="enumerate"), args=[counted, *_]):
                return self._loop_variables(inner, counted)
            case ast.Tuple(elts=targets), ast.Call(func=ast.Name(id="zip"), args=sources):
                return [pair for both in zip(targets, sources, strict=False) for pair in self._loop_variables(*both)]
            case ast.Name(id=name), _:
                return [(name, [member for value in self.values(source) for member in members(value)])]
        return []

    def values(self, node: ast.expr) -> list[Any]:
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, [])
            case ast.Attribute(value=holder, attr=name):
                return [found for value in self.values(holder) if (found := _attribute(value, name)) is not None]
            case ast.Subscript(value=holder, slice=index):
                return [found for value in self.values(holder) for found in _items(value, index)]
        return []


def members(container: Any) -> list[Any]:
    """Without a call of the container's own __iter__, which may draw random numbers."""
    if isinstance(container, nn.Sequential | nn.ModuleList):
        return list(submodules(container).values())
    return list(container) if type(container) in (list, tuple) else []


def _attribute(holder: Any, name: str) -> Any:
    if isinstance(holder, nn.Module):
        return submodules(holder).get(name, vars(holder).get(name))
    return vars(holder).get(name) if isinstance(holder, ModuleType) else None


def _items(container: Any, index: ast.expr) -> list[Any]:
    """A variable index may pick any item, and a variable bound of a slice may be absent."""

    def constant(node: ast.expr | None) -> Any:
        try:
            return node and ast.literal_eval(node)
        except ValueError:
            return None

    key = constant(index)
    if isinstance(container, nn.ModuleDict | Mapping):
        return [value for name, value in container.items() if key in (None, name)]
    items = members(container)
    if isinstance(index, ast.Slice):
        return [items[constant(index.lower) : constant(index.upper) : constant(index.step)]]
    return items[key:][:1] if isinstance(key, int) else items
