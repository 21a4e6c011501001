"""Decides which of a model's layers are fused, and why the others are not."""

import ast
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from . import syntax
from .pairs import ACTIVATION_MODULES, LAYER_RANKS, LAYER_TYPES, epilogue_of, layer_obstacle, slopes_fit
from .resolve import Resolver, members
from .source import Method, Unreadable

SiteKeys = frozenset[tuple[str, str]]  # a method's name and a Site.key
SEQUENTIAL = ("forward", "sequential")


@dataclass
class Findings:
    fused: dict[nn.Module, str] = field(default_factory=dict)  # each layer's activation
    skipped: dict[nn.Module, str] = field(default_factory=dict)  # each layer's reason

    def skip_all(self, module: nn.Module, reason: str) -> None:
        for layer in module.modules():
            self.skipped.setdefault(layer, reason)

    def sites_of(self, module: nn.Module, kind: Any) -> SiteKeys:
        """The places in the module's own methods that are worth fusing."""
        if not any(isinstance(layer, LAYER_TYPES) for layer in module.modules() if layer is not module):
            return frozenset()
        keys = set()
        if kind.forward is nn.Sequential.forward and self._judge_sequence(members(module)):
            keys.add(SEQUENTIAL)
        for name, function in _own_methods(kind, set(module._modules)):
            try:
                method = Method(function)
            except Unreadable as cause:
                if name == "forward":
                    for child in module.children():
                        self.skipped.setdefault(child, f"{kind.__name__}.forward {cause}")
                continue
            accepted: list[str] = []
            syntax.rewrite(method.tree, partial(self._judge_site, Resolver(method, module), accepted))
            keys |= {(name, key) for key in accepted}
        return frozenset(keys)

    def _judge_site(self, resolver: Resolver, accepted: list[str], site: syntax.Site) -> bool:
        layers, call = resolver.values(site.layer), site.activation
        if call is None:
            verdicts = [self._judge_sequence(members(sequence)) for sequence in layers]
        else:
            activations = [name] if (name := syntax.method_name(call)) else resolver.values(call.func)
            verdicts = [self._judge(layer, f, site.obstacle, call) for layer in layers for f in activations]
        if any(verdicts):
            accepted.append(site.key)
        return any(verdicts)

    def _judge_sequence(self, modules: list[Any]) -> bool:
        pairs = [(layer, after) for layer, after in pairwise(modules) if type(after) in ACTIVATION_MODULES]
        return sum(self._judge(*pair) for pair in pairs) > 0

    def _judge(self, layer: Any, activation: Any, obstacle: str | None = None, call: ast.Call | None = None) -> bool:
        if not isinstance(layer, LAYER_TYPES) or not isinstance(activation, Hashable):
            return False
        is_module = type(activation) in ACTIVATION_MODULES
        options: dict[str, Any] = {}
        if call and not is_module:
            options = {x.arg: x.value.value for x in call.keywords if x.arg and isinstance(x.value, ast.Constant)}
            options["weight"] = torch.empty(1, device="meta")  # F.prelu's slopes are known only at run time
        epilogue = epilogue_of(activation, **options)
        if not (epilogue or is_module):
            return False
        name = type(activation).__name__ if is_module else str(getattr(activation, "__name__", activation))
        obstacle = layer_obstacle(layer) or obstacle
        if epilogue is None:
            obstacle = obstacle or f"its {name} has hooks, or options that the kernels lack"
        elif not obstacle and (alpha := epilogue[1]) is not None:
            if not slopes_fit(alpha, layer, LAYER_RANKS[type(layer)]):
                obstacle = "its PReLU's slopes run along another axis"
            elif alpha.numel() > 1 and type(layer) is nn.Linear:
                name += " (on 2-D inputs, where the slopes run along its outputs)"
        if obstacle:
            self.skipped[layer] = obstacle
        else:
            self.fused[layer] = name
        return not obstacle


def _own_methods(kind: type, children: set[str]) -> Iterator[tuple[str, FunctionType]]:
    """forward, and the other ordinary methods that name a child."""
    for name in dir(kind):
        function = inspect.getattr_static(kind, name, None)
        if not isinstance(function, FunctionType) or name.startswith("__") or function is nn.Sequential.forward:
            continue
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code and function is not nn.Module.forward and (name == "forward" or children & _names_in(code)):
            yield name, function


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
