"""Recovers source for a method that has none, such as one typed at a prompt, if it has no branch or loop.

The method runs once with every argument and global replaced by a symbol that writes down what is done to it. No real
value takes part, so none can be mistaken for a constant.
"""

import dis
import inspect
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

# What a symbol could not see being done.
_UNSEEN = re.compile(
    "JUMP|ITER|IS_OP|CONTAINS|TO_BOOL|NOT$|STORE_(?!FAST)|DELETE|FORMAT|CONVERT|IMPORT|MAKE_|YIELD|GENERATOR|WITH|"
    "SPECIAL|RAISE|EXC|DEREF|BUILD_SET"
)
_BINARY = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BINARY |= {"matmul": "@", "and": "&", "or": "|"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def recover_source(function: FunctionType) -> str | None:
    code = function.__code__
    has_stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount
    if has_stars or code.co_freevars or any(_UNSEEN.search(x.opname) for x in dis.get_instructions(code)):
        return None
    lines: list[str] = []
    parameters = code.co_varnames[: code.co_argcount]
    try:
        symbolic = FunctionType(code, {name: _Symbol(lines, name) for name in code.co_names})
        lines.append(f"return {symbolic(*(_Symbol(lines, name) for name in parameters))!r}")
    except TypeError:  # a symbol was unpacked, or met an operator that it does not know
        return None
    return "\n    ".join([f"def {code.co_name}({', '.join(parameters)}):", *filter(None, lines)])


class _Symbol:
    """A name, or a lookup that is given a name of its own only if something runs before it is used."""

    def __init__(self, lines: list[str], text: str) -> None:
        _state(self).update(lines=lines, text=text, slot=len(lines))
        lines.append("")

    def __repr__(self) -> str:
        state = _state(self)
        lines, text, slot = state.values()
        if not text.isidentifier() and any(lines[slot + 1 :]):
            state["text"] = f"_value_{slot}"
            lines[slot] = f"{state['text']} = {text}"
        return state["text"]

    def __getattribute__(self, name: str) -> "_Symbol":
        return _Symbol(_state(self)["lines"], f"{self!r}.{name}")

    def __getitem__(self, key: object) -> "_Symbol":
        return _Symbol(_state(self)["lines"], f"{self!r}[{key!r}]")

    def __call__(self, /, *args: object, **kwargs: object) -> "_Symbol":
        arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return _record(self, f"{_state(self)['text']}({', '.join(arguments)})")

    __iter__ = __hash__ = None  # type: ignore[assignment]


def _state(symbol: _Symbol) -> dict[str, Any]:
    return object.__getattribute__(symbol, "__dict__")


def _record(symbol: _Symbol, expression: str) -> _Symbol:
    lines = _state(symbol)["lines"]
    name = f"_value_{len(lines)}"
    lines.append(f"{name} = {expression.replace('<result>', name)}")
    return _Symbol(lines, name)


def _operator(template: str) -> Callable[..., _Symbol]:
    return lambda *operands: _record(operands[0], template.format(*map(repr, operands)))


_OPERATORS = {"neg": "-{0}", "invert": "~{0}"}
for _name, _sign in (_BINARY | _COMPARISONS).items():
    _OPERATORS[_name] = f"{{0}} {_sign} ({{1}})"
for _name, _sign in _BINARY.items():
    _OPERATORS |= {f"r{_name}": f"({{1}}) {_sign} {{0}}", f"i{_name}": f"{{0}}; <result> {_sign}= {{1}}"}
for _name, _template in _OPERATORS.items():
    setattr(_Symbol, f"__{_name}__", _operator(_template))
