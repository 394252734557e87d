"""Hash the Python code that writes a kernel, so that its machine code is found without running it.

A kernel's LLVM IR identifies its machine code exactly, but writing the IR takes longer than a short
simulation. The IR depends only on the kernel's body and on what that refers to: other functions,
classes and constants. So `compiler.py` keys its cache by a hash of those.

The hash is taken from the objects in memory, and not from their source files. It is therefore right
even if a constant was patched, or a file was edited after it was imported. Stale machine code would
give wrong results, so code that refers to anything whose effect is not certain gets no hash.
"""

import functools
import opcode
import sys
import types
from collections.abc import Iterator
from typing import Any

import llvmlite
from llvmlite import ir

from stuckat.core.files.atomic import digest

# These libraries have no state that a kernel could read, so their names and versions identify them.
_LIBRARIES = {
    *("builtins", "collections", "contextlib", "dataclasses", "functools", "itertools"),
    *("llvmlite", "math", "operator", "reprlib", "typing", "_collections", "_operator"),
}
_LITERALS = (type(None), bool, int, float, str, bytes, range, type(Ellipsis))
# With these built-in functions, code could reach values that it does not name.
_INDIRECT = {"__import__", "eval", "exec", "open"}


class _UncertainError(Exception):
    """The code refers to something that cannot be hashed."""


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the names that some code uses for globals and attributes, in nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _code_parts(code: types.CodeType) -> list[object]:
    """List what decides the effect of some code. Its file and its line numbers do not."""
    if opcode.opmap["IMPORT_NAME"] in code.co_code[::2] or _INDIRECT.intersection(code.co_names):
        raise _UncertainError
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return [repr((code.co_code, code.co_exceptiontable, signature, names)), *code.co_consts]


def _function_parts(function: types.FunctionType) -> list[object]:
    """List a function's code and the values that it uses."""
    # A library's decorator, such as `contextmanager`, holds our own function in its closure.
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    scope, code = function.__globals__, function.__code__
    if _is_library(scope.get("__name__")):
        return [scope["__name__"], code.co_qualname, closure]
    used = {name: scope[name] for name in _names_in(code) if name in scope}
    return [code, function.__defaults__, function.__kwdefaults__, vars(function), closure, used]


def _class_parts(cls: type) -> list[object]:
    """List a class's bases and members, without Python's notes on it, such as `__annotations__`."""
    if _is_library(cls.__module__):
        return [cls.__module__, cls.__qualname__]
    members = {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith("__") or callable(member) or isinstance(member, classmethod)
    }
    return [cls.__qualname__, cls.__bases__, members]


def _parts(value: Any) -> list[object]:
    """List the values of which `value` consists, or raise `_UncertainError`."""
    kind = type(value)
    if kind in (tuple, list):
        return list(value)
    if kind is dict:
        return [*value, *value.values()]
    if kind in (set, frozenset) and all(type(item) in _LITERALS for item in value):
        return [*sorted(map(repr, value))]
    if kind is types.CodeType:
        return _code_parts(value)
    if kind is types.FunctionType:
        return _function_parts(value)
    if isinstance(value, type):
        return _class_parts(value)
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is property:
        return [value.fget, value.fset]
    if kind is types.ModuleType and _is_library(value.__name__):
        return [value.__name__]
    if kind is types.BuiltinFunctionType and isinstance(value.__self__, type | types.ModuleType):
        return [value.__self__, value.__name__]
    if kind.__name__ == "_lru_cache_wrapper" and _is_library(value.__module__):
        return [value.__wrapped__]
    if isinstance(value, ir.Type) or kind.__module__ == "typing":
        return [str(value)]
    if kind.__name__ in ("_tuplegetter", "member_descriptor"):  # a named tuple's field, or a slot
        return []
    raise _UncertainError


def fingerprint(*roots: object) -> str | None:
    """Hash some values and all that they refer to, or return None if that cannot be done safely."""
    words = [sys.version, llvmlite.__version__]
    numbers: dict[object, int] = {}  # Functions and classes refer to each other in cycles.

    def add(value: object) -> None:
        if type(value) in _LITERALS:
            words.append(repr(value))
            return
        if isinstance(value, type | types.FunctionType):
            if value in numbers:
                words.append(f"#{numbers[value]}")
                return
            numbers[value] = len(numbers)
        parts = _parts(value)
        words.append(f"{type(value).__name__} of {len(parts)}")
        for part in parts:
            add(part)

    try:
        add(roots)
    except (_UncertainError, RecursionError, ValueError):  # A closure's empty cell is a ValueError.
        return None
    return digest("\n".join(words))
