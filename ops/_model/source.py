"""A method's syntax tree, and the way back from a changed tree to a function."""

import ast
import copy
import dis
import inspect
import linecache
from bisect import bisect_left
from functools import lru_cache, update_wrapper
from types import CellType, CodeType, FunctionType
from typing import Any

# Instructions that vary with how a method's surroundings were compiled, in a notebook or in a file.
_IGNORED = ("PUSH_NULL", "EXTENDED_ARG", "NOP")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "CALL_METHOD": "CALL_FUNCTION"}
_KINDS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


class Unreadable(Exception):
    """No source can be trusted to say what the method does."""


class Method:
    """`tree` may be changed, and then built."""

    def __init__(self, outermost: FunctionType) -> None:
        self._wrappers: list[FunctionType] = []  # such as torch.no_grad's, outermost first
        function: Any = outermost
        while hasattr(function, "__wrapped__"):
            inner, cells = function.__wrapped__, function.__closure__ or ()
            if not isinstance(inner, FunctionType) or not any(_contents(cell) is inner for cell in cells):
                raise Unreadable("has a decorator that cannot be seen through")
            self._wrappers.append(function)
            function = inner
        self.function: FunctionType = function
        code = function.__code__
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        self._line = code.co_firstlineno
        if _fingerprint(_find_code(_compile_text(text), code.co_name, self._line)) != _fingerprint(code):
            raise Unreadable("has no up-to-date source file")
        self._text = text
        self.tree = copy.deepcopy(_cached_definition(text, code.co_name, self._line))

    def variables(self) -> dict[str, Any]:
        """What the names that the method does not bind itself stand for."""
        return {**self.function.__globals__, **{name: _contents(cell) for name, cell in self._cells().items()}}

    def _cells(self) -> dict[str, CellType]:
        return dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True))

    def build(self) -> FunctionType:
        # Compiling the whole file keeps private names, closures, super() and line numbers as they were.
        file = ast.parse(self._text)
        _find_definition(file, self.tree.name, self._line).body = self.tree.body
        compiled = compile(ast.fix_missing_locations(file), self.function.__code__.co_filename, "exec")
        code: Any = _find_code(compiled, self.tree.name, self._line)
        cells = self._cells()
        built = _rebuilt(self.function, code, tuple(cells[name] for name in code.co_freevars))
        for wrapper in reversed(self._wrappers):
            inner = wrapper.__wrapped__  # type: ignore[attr-defined]
            closure = tuple(CellType(built) if _contents(x) is inner else x for x in wrapper.__closure__ or ())
            built = _rebuilt(wrapper, wrapper.__code__, closure)
        return built


def owner_of(function: ast.FunctionDef) -> str:
    """What the method calls its `self`; empty if it has no parameters."""
    return next((parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)), "")


def _contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _rebuilt(original: FunctionType, code: CodeType, closure: tuple[CellType, ...]) -> Any:
    function = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    function.__kwdefaults__ = copy.copy(original.__kwdefaults__)
    return update_wrapper(function, original)


def variant(original: Any, body: Any) -> Any:
    """A copy of `body` that goes by the original's name and source, which is what TorchScript reads."""
    return update_wrapper(FunctionType(body.__code__, body.__globals__), original, assigned=("__name__", "__doc__"))


def _find_definition(file: ast.Module, name: str, line: int) -> ast.FunctionDef:
    for node in ast.walk(file):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == line:
                return node
    raise Unreadable("is not an ordinary method")


@lru_cache(maxsize=128)
def _cached_definition(text: str, name: str, line: int) -> ast.FunctionDef:
    return _find_definition(ast.parse(text), name, line)


@lru_cache(maxsize=8)
def _compile_text(text: str) -> CodeType | None:
    try:
        return compile(text, "<source>", "exec")
    except SyntaxError:
        return None


def _find_code(code: CodeType | None, name: str, line: int) -> CodeType | None:
    if code is None or (code.co_name, code.co_firstlineno) == (name, line):
        return code
    inner = (_find_code(constant, name, line) for constant in code.co_consts if isinstance(constant, CodeType))
    return next(filter(None, inner), None)


def _fingerprint(code: CodeType | None) -> list[Any] | None:
    """Equal for two compilations of one text, so that a file edited since it was imported is noticed."""
    if code is None:
        return None
    bytecode = dis.Bytecode(code)
    kept = [x for x in bytecode if x.opname not in _IGNORED]
    offsets = [x.offset for x in kept]

    def argument(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasjrel or instruction.opcode in dis.hasjabs:
            return bisect_left(offsets, instruction.argval)
        value = instruction.argval
        return _fingerprint(value) if isinstance(value, CodeType) else repr(value)  # tells 1 from 1.0, 0.0 from -0.0

    handlers = getattr(bytecode, "exception_entries", ())  # before Python 3.11 they are instructions
    return [
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames, code.co_flags & _KINDS),
        [[bisect_left(offsets, offset) for offset in (x.start, x.end, x.target)] for x in handlers],
        [(_SYNONYMS.get(x.opname, x.opname), argument(x)) for x in kept],
    ]
