"""Finds, in a method's syntax tree, the places where one call's result goes straight into another and nowhere else.

Working on syntax rather than on a trace keeps every branch, flag and side effect of the method as it was written.
"""

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .activations import ACTIVATION_METHODS
from .source import owner_of

# The functions of `steps` that a rewritten method finds on its `self`.
RUN_PAIR, RUN_STEPS, RUN_IN_ORDER = "_fusedops_run_pair", "_fusedops_run_steps", "_fusedops_run_in_order"
USED_TWICE = "its result is used elsewhere too, before the activation"
_EAGER_EXPRESSIONS = ast.Call | ast.BinOp | ast.UnaryOp | ast.Attribute | ast.Subscript | ast.Tuple | ast.List


class Site(NamedTuple):
    """`activation(layer(x))`, or with no activation a loop that calls each member of `layer` in order."""

    layer: ast.expr
    activation: ast.Call | None = None
    obstacle: str | None = None

    @property
    def key(self) -> str:
        """Names the site in a way that outlasts edits elsewhere in its file."""
        after = self.activation and (method_name(self.activation) or ast.unparse(self.activation.func))
        return f"{ast.unparse(self.layer)} {after}"


def method_name(call: ast.Call) -> str | None:
    """The name in `z.relu()`."""
    is_method = isinstance(call.func, ast.Attribute) and not call.args and not call.keywords
    return call.func.attr if is_method and call.func.attr in ACTIVATION_METHODS else None  # type: ignore[attr-defined]


def rewrite(function: ast.FunctionDef, accept: Callable[[Site], bool]) -> None:
    """Shows `accept` every site, and fuses in place those with no obstacle that it accepts."""
    owner = owner_of(function)
    sees_locals = any(names(function, name) for name in ("locals", "vars", "eval", "exec"))
    if owner and not sees_locals and all(isinstance(name.ctx, ast.Load) for name in names(function, owner)):
        _Rewriter(function, accept).rewrite_block(function.body)


def helper(function: ast.FunctionDef, name: str) -> ast.expr:
    return ast.Attribute(ast.Name(owner_of(function), ast.Load()), name, ast.Load())


def names(node: ast.AST, name: str) -> list[ast.Name]:
    return [child for child in ast.walk(node) if isinstance(child, ast.Name) and child.id == name]


def reads(node: ast.AST, name: str) -> int:
    updates = sum(isinstance(x, ast.AugAssign) and is_name(x.target, name) for x in ast.walk(node))
    return updates + sum(not isinstance(x.ctx, ast.Store) for x in names(node, name))


def is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def assigned_name(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr()):
            return name
    return None


def is_lookup(node: ast.AST) -> bool:
    """Whether an expression, such as self.layers[i + 1], only names something, so that it may run early or late."""
    calls = ast.Call | ast.NamedExpr | ast.Starred | ast.Await | ast.Yield | ast.YieldFrom | ast.comprehension
    return not any(isinstance(child, calls) for child in ast.walk(node))


def is_loop_local(function: ast.FunctionDef, loop: ast.For) -> bool:
    """Whether the loop's variables are read only inside loops that set them."""
    loops: list[tuple[ast.AST, ast.expr]] = [(x, x.target) for x in ast.walk(function) if isinstance(x, ast.For)]
    loops += [(x, x.generators[0].target) for x in ast.walk(function) if isinstance(x, ast.ListComp)]
    variables = [x.id for x in ast.walk(loop.target) if isinstance(x, ast.Name)]
    inside = {
        id(use) for node, target in loops for name in variables if names(target, name) for use in names(node, name)
    }
    uses = [use for name in variables for use in names(function, name)]
    sets_attribute = any(isinstance(x, ast.Attribute) for x in ast.walk(loop.target))
    return all(id(use) in inside for use in uses) and not sets_attribute


def is_layer_call(node: ast.AST | None) -> bool:
    match node:
        case ast.Call(func=func, args=[x], keywords=[]):
            return is_lookup(func) and not isinstance(x, ast.Starred)
    return False


def _activation_input(node: ast.AST) -> ast.expr | None:
    """z, if the node has the form of `f(z, options)` or `z.relu()`."""
    if not isinstance(node, ast.Call):
        return None
    if method_name(node):
        return node.func.value  # type: ignore[attr-defined]
    fits = node.args and all(map(is_lookup, [node.func, *node.args[1:], *node.keywords]))
    return node.args[0] if fits else None


def _first_evaluated(node: ast.AST | None) -> Iterator[ast.AST]:
    """The chain of nested expressions that leads to the first thing that an expression computes."""
    while node is not None:
        yield node
        if not isinstance(node, _EAGER_EXPRESSIONS):
            return
        node = next((child for child in ast.iter_child_nodes(node) if not is_lookup(child)), None)


def _replace_child(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list):
            value[:] = [new if child is old else child for child in value]


class _Rewriter:
    def __init__(self, function: ast.FunctionDef, accept: Callable[[Site], bool]) -> None:
        self.function, self.accept = function, accept

    def rewrite_block(self, block: list[ast.stmt]) -> None:
        for index, statement in enumerate(block):
            if isinstance(statement, ast.For) and (loop := self._fused_loop(statement)):
                block[index] = loop
            else:
                self._pull_activation_up(block, index)
                self._visit(block[index])

    def _visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            return  # names mean other things in there
        z = _activation_input(node)
        if isinstance(z, ast.Call) and isinstance(node, ast.Call) and is_layer_call(z):
            self._fuse(node, z, None)
        for _, value in ast.iter_fields(node):
            children = value if isinstance(value, list) else [value]
            if children and isinstance(children[0], ast.stmt):
                self.rewrite_block(children)
            else:
                for child in children:
                    if isinstance(child, ast.AST):
                        self._visit(child)

    def _fuse(self, activation: ast.Call, layer: ast.Call, obstacle: str | None) -> bool:
        if not self.accept(Site(layer.func, activation, obstacle)) or obstacle:
            return False
        method = method_name(activation)
        activation.args[:1] = [ast.Constant(method) if method else activation.func, layer.func, layer.args[0]]
        activation.func = helper(self.function, RUN_PAIR)
        return True

    def _pull_activation_up(self, block: list[ast.stmt], index: int) -> None:
        """`z = layer(x)`, then a statement that starts by computing `activation(z)`: z becomes that result."""
        statement, rest = block[index], block[index + 1 :]
        name, layer = assigned_name(statement), getattr(statement, "value", None)
        if not (name and rest and isinstance(layer, ast.Call) and is_layer_call(layer)):
            return
        if not isinstance(rest[0], ast.Assign | ast.AnnAssign | ast.Return | ast.Expr):
            return
        parent: ast.AST = rest[0]
        for node in _first_evaluated(rest[0].value):
            if isinstance(node, ast.Call) and (z := _activation_input(node)) and is_name(z, name):
                if not self._fuse(node, layer, None if self._is_read_once(name, statement, rest) else USED_TWICE):
                    return
                if parent is rest[0]:  # that statement does it all
                    block[index] = ast.Pass()
                else:
                    statement.value = node  # type: ignore[attr-defined]
                    _replace_child(parent, node, z)
                return
            parent = node

    def _is_read_once(self, name: str, statement: ast.stmt, rest: list[ast.stmt]) -> bool:
        for node in ast.walk(self.function):
            is_scope = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp)
            if is_scope and node is not self.function and names(node, name):
                return False  # it could be read at any time
            if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
                return False
            if isinstance(node, ast.Try) and reads(node, name) and statement in ast.walk(node):
                return reads(self.function, name) == 1  # an exception may skip what would overwrite it
        if reads(rest[0], name) != 1:
            return False
        for later in rest:
            if later is not rest[0] and reads(later, name):
                return False
            if assigned_name(later) == name or isinstance(later, ast.Return):
                return True
            if any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(later)):
                break
        return reads(self.function, name) == 1

    def _fused_loop(self, loop: ast.For) -> ast.stmt | None:
        """`for module in modules: x = module(x)`, or `for i in range(n): x = modules[i](x)`."""
        match loop:
            case ast.For(
                target=ast.Name(id=member),
                body=[ast.Assign(targets=[ast.Name(id=x)], value=ast.Call(func=callee, args=[argument], keywords=[]))],
                orelse=[],
            ) if is_name(argument, x) and not names(callee, x) and is_loop_local(self.function, loop):
                pass
            case _:
                return None
        match callee, loop.iter:
            case ast.Name(id=name), container if name == member and is_lookup(container):
                modules = container
            case ast.Subscript(value=container), ast.Call(func=ast.Name(id="range")) if is_lookup(callee):
                modules = ast.ListComp(callee, [ast.comprehension(loop.target, loop.iter, [], 0)])
            case _:
                return None
        if not self.accept(Site(container)):
            return None
        call = ast.Call(helper(self.function, RUN_IN_ORDER), [modules, argument], [])
        return ast.copy_location(ast.Assign([ast.Name(x, ast.Store())], call), loop)
