"""Makes a wrapper look, in `help()`, like what its user calls.

A call is a generator that takes a client first. Its user passes no client, and gets its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import inspect

F = TypeVar("F", bound=Callable[..., Any])


def describe(wrapper: F, call: Callable[..., Any], *, method: bool) -> F:
    """Gives `wrapper` the name, the docstring and the arguments of `call`."""
    annotations = dict(call.__annotations__)
    del annotations["client"]
    annotations["return"] = annotations["return"].removeprefix("Steps[").removesuffix("]")
    wrapper.__name__ = wrapper.__qualname__ = call.__name__
    wrapper.__doc__ = call.__doc__
    wrapper.__annotations__ = annotations
    vars(wrapper)["__wrapped__"] = _Signature(call, annotations["return"], method)
    return wrapper


def name_methods(client: type) -> None:
    """Names each method after its attribute, which may differ from the name of its call."""
    for name, method in vars(client).items():
        if hasattr(method, "__wrapped__"):
            method.__name__, method.__qualname__ = name, f"{client.__name__}.{name}"


class _Signature:
    """`inspect` finds this by following `__wrapped__`, so no import has to pay for a signature."""

    def __init__(self, call: Callable[..., Any], result: str, method: bool) -> None:
        self.__wrapped__ = call
        self._result = result
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        import inspect

        first, *others = inspect.signature(self.__wrapped__).parameters.values()
        if self._method:
            others.insert(0, first.replace(name="self", annotation=first.empty))
        return inspect.Signature(others, return_annotation=self._result)
