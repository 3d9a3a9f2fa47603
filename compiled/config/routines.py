"""Turns a routine, a precision and tuning parameters into a source and its options."""

from __future__ import annotations

import operator
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias

import msgspec

from compiled import compilers
from compiled.compilers.interface import Backend
from compiled.errors import RequestError, unknown
from compiled.protocol.records import PRECISIONS, File, Routine

if TYPE_CHECKING:
    import numpy as np

GivenPrecision: TypeAlias = "str | int | type[np.inexact[Any]] | np.dtype[Any] | None"
_NUMPY_TYPES = "float16", "float32", "float64", "complex64", "complex128"
_DEFINE = re.compile(rb"(?:^| )-D ?(\w+)(?:=(-?[0-9]{1,18})(?= |$))?")


class Part(NamedTuple):
    """One file of a joined source."""

    name: bytes
    first_line: int


class Expansion(NamedTuple):
    source: bytes
    options: tuple[bytes, ...]
    parts: tuple[Part, ...]
    parameters: dict[str, int]


def precision_name(given: GivenPrecision) -> str:
    """The name of a precision that is given in any letter case, by number, or as a NumPy type."""
    shown = str(getattr(given, "__name__", given))
    text = re.sub(r"[_ ]", "-", shown.strip().lower())
    for (name, number), in_numpy in zip(PRECISIONS.items(), _NUMPY_TYPES, strict=True):
        if text in (name, str(number), in_numpy):
            return name
    raise RequestError(unknown("precision", shown, PRECISIONS))


def optional_precision(given: GivenPrecision) -> str:
    return "" if given is None or (isinstance(given, str) and not given) else precision_name(given)


def checked_variant(given: object) -> str | int | None:
    if given is None or isinstance(given, str):
        return given
    if not isinstance(given, SupportsIndex):
        raise RequestError(f"a variant is a name or a place in the list, not {given!r}")
    return int(operator.index(given))


def with_variant(routine: Routine, variant: str | int | None) -> Routine:
    """Returns the routine with the options of the variant that has this name or place."""
    if variant is None:
        return routine
    names = routine.variant_names
    place = names.index(variant) if isinstance(variant, str) and variant in names else variant
    if isinstance(place, str) or not 0 <= place < len(routine.variants):
        valid = names or map(str, range(len(routine.variants)))
        raise RequestError(f"routine {routine.name!r}: {unknown('variant', str(variant), valid)}")
    return msgspec.structs.replace(routine, options=routine.options + routine.variants[place])


def choose_precision(routine: Routine, asked: GivenPrecision) -> str:
    """The precision to build in: the one asked for, else single, else the routine's first."""
    if name := optional_precision(asked):
        if name not in routine.precisions:
            has = ", ".join(routine.precisions) or "none"
            raise RequestError(f"routine {routine.name!r} has no precision {name}; it has: {has}")
        return name
    return "single" if "single" in routine.precisions else next(iter(routine.precisions), "")


def expand(
    routine: Routine,
    files: Sequence[File | None],
    precision: str,
    parameters: Mapping[str, int],
    extra: Sequence[bytes] = (),
) -> Expansion:
    """`files` are the routine's sources. A -D in the options wins over a parameter."""
    source, parts = b"", []
    for path, file in zip(routine.sources, files, strict=True):
        if file is None or file.error:
            why = file.error if file else "no such file"
            raise RequestError(f"routine {routine.name!r}: cannot read {os.fsdecode(path)}: {why}")
        if source and not source.endswith(b"\n"):
            source += b"\n"
        parts.append(Part(path, source.count(b"\n") + 1))
        source += file.content.removeprefix(BOM_UTF8)

    given = (*routine.options, *extra)
    defined = {name.decode(): value for name, value in _DEFINE.findall(b" ".join(given))}
    options = [b"-DPRECISION=%d" % PRECISIONS[precision]] if precision else []
    effective = dict(parameters)
    for name, value in sorted(parameters.items()):
        if not (name.isascii() and name.isidentifier()):
            raise RequestError(f"the parameter {name!r} is not a C identifier")
        if name not in defined:
            options.append(f"-D{name}={value}".encode())
        elif defined[name]:
            effective[name] = int(defined[name])
    folders = dict.fromkeys((*map(os.path.dirname, routine.sources), routine.folder))
    options += [*(item for folder in folders for item in (b"-I", folder)), *given]
    implied = compilers.get(routine.backend).implied_options(tuple(options))
    return Expansion(source, implied, tuple(parts), effective)


def check_header_names(names: Iterable[bytes]) -> None:
    """Headers that are given as text must lie in one folder, each under its own name."""
    taken = set(names)
    for name in taken:
        parts = name.split(b"/")
        folders = (b"/".join(parts[:count]) for count in range(1, len(parts)))
        if b"\0" in name or {b"", b".", b".."} & set(parts) or taken.intersection(folders):
            raise RequestError(f"the header name {os.fsdecode(name)!r} is no plain relative path")


def chosen_arch(asked: str | None, in_options: str) -> str | None:
    if asked and in_options and asked.lower() != in_options.lower():
        raise RequestError(f"`arch` is {asked} and the options say {in_options}; give only one")
    return in_options or asked


def check_name_expressions(compiler: Backend, names: Sequence[bytes]) -> None:
    from compiled.compilers.scan import scan

    if names and not compiler.by_architecture:
        raise RequestError(f"the {compiler.name} back end has no name expressions")
    for name in names:
        if not re.fullmatch(rb"[ -~]+", name) or b"#" in name or not scan(name).self_contained:
            raise RequestError(f"{os.fsdecode(name)!r} is no name expression, such as 'k<float>'")
