"""How a process talks to the daemon. `compiled.api` makes the public clients of these parts."""

from compiled import aliases


def __getattr__(name: str) -> object:
    if name not in aliases.VALUES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return aliases.value(name)
