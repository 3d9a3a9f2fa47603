"""How a process talks to the daemon. `compiled.api` makes the public clients of these parts."""

from compiled import aliases

__all__ = list(aliases.CLIENT_NAMES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> object:
    if name not in aliases.CLIENT_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return aliases.value(name)
