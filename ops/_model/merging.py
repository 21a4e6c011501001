"""Merges a method's fused pairs that follow one another, in a loop or in a row, into one call of `run_steps`.

That call sees the whole run, and can give narrow layers to one kernel. It takes the input and a list of steps, each
`(activation, layer, args, kwargs)`; a last layer with no activation has None for it.
"""

import ast
from typing import NamedTuple

from . import syntax
from .syntax import assigned_name, is_layer_call, is_lookup, is_loop_local, is_name, names, reads


class Run(NamedTuple):
    source: ast.expr
    steps: list[ast.expr]
    target: str | None  # None if the result is returned
    is_open: bool  # it ends in a pair, so that more may follow


def merge_runs(function: ast.FunctionDef) -> None:
    # After an exception, or from another scope, a variable could be seen to have missed a step.
    scopes = (ast.Lambda, ast.FunctionDef, ast.GeneratorExp, ast.Try, ast.Global, ast.Nonlocal)
    nodes = list(ast.walk(function))
    if not any(isinstance(node, scopes) for node in nodes[1:]):
        for block in [value for node in nodes for _, value in ast.iter_fields(node) if _is_block(value)]:
            block[:] = _merged(function, _without_pass(block)) or block


def _without_pass(block: list[ast.stmt]) -> list[ast.stmt]:
    return [statement for statement in block if not isinstance(statement, ast.Pass)]


def _is_block(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(each, ast.stmt) for each in value)


def _merged(function: ast.FunctionDef, block: list[ast.stmt]) -> list[ast.stmt]:
    merged: list[ast.stmt] = []
    previous = None
    for statement in block:
        run = _run_of_loop(function, statement) if isinstance(statement, ast.For) else _run_of(statement)
        if run and previous and _follows(function, previous, run):
            run = run._replace(source=previous.source, steps=previous.steps + run.steps)
            statement = merged.pop()
        if run and (len(run.steps) > 1 or isinstance(run.steps[0], ast.Starred)):
            steps = ast.List(run.steps, ast.Load())
            call = ast.Call(syntax.helper(function, syntax.RUN_STEPS), [run.source, steps], [])
            replacement = ast.Assign([ast.Name(run.target, ast.Store())], call) if run.target else ast.Return(call)
            statement = ast.copy_location(replacement, statement)
        merged.append(statement)
        previous = run
    return merged


def _follows(function: ast.FunctionDef, first: Run, second: Run) -> bool:
    """Whether the second takes the first's result, which nothing else needs."""
    name = first.target
    if not (name and first.is_open and is_name(second.source, name)) or any(names(x, name) for x in second.steps):
        return False
    return second.target in (name, None) or reads(function, name) == 1


def _run_of(statement: ast.stmt) -> Run | None:
    target, value = assigned_name(statement), getattr(statement, "value", None)
    if value is None or not (target or isinstance(statement, ast.Return)):
        return None
    steps: list[ast.expr] = []
    is_open = not is_layer_call(value)
    if not is_open:
        steps, value = [_step(ast.Constant(None), value.func, [], [])], value.args[0]
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr == syntax.RUN_PAIR:
        activation, layer, x, *args = value.args
        steps, value = [_step(activation, layer, args, value.keywords), *steps], x
    return Run(value, steps, target, is_open) if steps else None


def _step(activation: ast.expr, layer: ast.expr, args: list[ast.expr], keywords: list[ast.keyword]) -> ast.expr:
    kwargs = ast.Dict([ast.Constant(x.arg) if x.arg else None for x in keywords], [x.value for x in keywords])
    return ast.Tuple([activation, layer, ast.Tuple(args, ast.Load()), kwargs], ast.Load())


def _run_of_loop(function: ast.FunctionDef, loop: ast.For) -> Run | None:
    """`for ...: x = activation(layer(x))`."""
    body = _without_pass(loop.body)
    run = _run_of(body[0]) if len(body) == 1 and not loop.orelse else None
    if not (run and run.target and run.is_open and len(run.steps) == 1 and is_name(run.source, run.target)):
        return None
    if names(run.steps[0], run.target) or not _only_counts(loop.iter) or not is_loop_local(function, loop):
        return None
    each = ast.ListComp(run.steps[0], [ast.comprehension(loop.target, loop.iter, [], 0)])
    return run._replace(steps=[ast.Starred(each, ast.Load())])


def _only_counts(node: ast.AST) -> bool:
    """Whether going through it has no effects, so that it may be done before the first layer runs."""
    match node:
        case ast.Call(func=ast.Name(id="range" | "len" | "enumerate" | "zip"), args=operands, keywords=[]):
            return all(map(_only_counts, operands))
        case ast.BinOp(left=left, right=right):
            return _only_counts(left) and _only_counts(right)
    return is_lookup(node)
