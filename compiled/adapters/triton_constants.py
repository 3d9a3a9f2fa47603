"""Finds the constants that a Triton kernel reads, and that Triton's own key leaves out."""

from __future__ import annotations

import ast
import enum
import types
from collections.abc import Iterator
from typing import Any


def missing_from_key(kernel: Any, seen: set[int], is_called: bool = False) -> Iterator[str]:
    """Yields the values that a kernel reads and that Triton's own key leaves out.

    With a changed value, Triton's cache would answer before any stage is called. Its key has the
    text of each function, their global constants, and the arguments of the outermost one.
    """
    function = getattr(kernel, "fn", None)
    if not isinstance(function, types.FunctionType) or id(kernel) in seen:
        return
    seen.add(id(kernel))
    if _is_library(function.__module__):
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    local = function.__code__.co_varnames
    definition = kernel.parse().body[0]
    for statement in definition.body:
        for first, *attributes in _dotted_names(statement):
            if first in scope and first not in local:
                value = scope[first]
                for attribute in attributes:
                    is_fixed = isinstance(value, types.ModuleType) and _is_library(value.__name__)
                    value = None if is_fixed else getattr(value, attribute, None)
                path = ".".join((first, *attributes))
                yield from _values(path, value, seen, is_keyed=not attributes)
    defaults = zip(definition.args.defaults, function.__defaults__ or (), strict=True)
    for expression, value in defaults if is_called else ():
        roots = (scope.get(first) for first, *_ in _dotted_names(expression))
        if not all(_is_library(getattr(each, "__name__", None)) for each in roots):
            yield from _values(ast.unparse(expression), value, seen, is_keyed=False)


def _dotted_names(node: ast.AST) -> Iterator[list[str]]:
    """Yields the parts of each name such as `a` or `a.b.c` within the node."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.insert(0, node.attr)
        node = node.value
    if isinstance(node, ast.Name):
        yield [node.id, *attributes]
    else:
        for child in ast.iter_child_nodes(node):
            yield from _dotted_names(child)


def _values(path: str, value: Any, seen: set[int], *, is_keyed: bool) -> Iterator[str]:
    from triton.language import constexpr, dtype

    if isinstance(value, constexpr | dtype | int | float | str | enum.Enum):
        if not is_keyed:
            yield f"{path}={value!r}"
    elif isinstance(value, tuple | list):
        for number, item in enumerate(value):
            yield from _values(f"{path}[{number}]", item, seen, is_keyed=False)
    elif hasattr(value, "cache_key"):
        yield from missing_from_key(value, seen, is_called=True)


def _is_library(module: str | None) -> bool:
    """Whether the module is one whose constants change only with its version."""
    return (module or "").partition(".")[0] in ("triton", "torch", "math")
