"""Every error that the package raises, and its code on the wire."""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar, Self


class CompiledError(Exception):
    """The base of all errors. `log` is the compiler's output; `reason` a short, countable name."""

    code: ClassVar[str] = "internal"

    def __init__(self, message: str, *, log: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.log = log
        self.reason = reason or self.code

    def with_log(self, log: bytes) -> Self:
        """Returns a copy of this error that has another log."""
        return type(self)(self.message, log=log.decode(errors="replace"), reason=self.reason)

    def __str__(self) -> str:
        return f"{self.message}\n{self.log.rstrip()}" if self.log.strip() else self.message


class CompileError(CompiledError):
    """The compiler did not accept the source or its options."""

    code = "compile"


class CompilerCrashError(CompileError):
    """The compiler died on this program."""

    code = "crash"


class BuildLimitError(CompileError):
    """The compiler was stopped at the time or memory limit."""

    code = "limit"


class RequestError(CompiledError):
    """The caller asked for something that makes no sense, such as an unknown device."""

    code = "request"


class ConfigError(CompiledError):
    """A config file is wrong."""

    code = "config"


class DatabaseError(CompiledError):
    """The tuning database cannot be read or written. Nothing in it was changed."""

    code = "database"


class DeniedError(CompiledError):
    """Only the daemon's owner, or root, may do this."""

    code = "denied"


class ProtocolError(CompiledError):
    """The other end sent bytes that are not this protocol."""

    code = "protocol"


class UnservableError(CompiledError):
    """The daemon cannot answer this request exactly, so the caller must build by itself."""

    code = "unservable"


class UnavailableError(CompiledError):
    """No daemon answers."""

    code = "unavailable"


def error_class(code: str) -> type[CompiledError]:
    """The class for a wire code. Codes from a newer daemon map to the base class."""
    classes: list[type[CompiledError]] = [CompiledError]
    for cls in classes:
        if cls.code == code:
            return cls
        classes.extend(cls.__subclasses__())
    return CompiledError


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    """Word the message for a misspelt name: the nearest valid one, or else all of them."""
    import difflib

    spellings = {each.lower(): each for each in valid}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1)
    if nearest:
        return f"unknown {what} {name!r}; did you mean {spellings[nearest[0]]!r}?"
    return f"unknown {what} {name!r}; known: {', '.join(spellings.values()) or 'none'}"
