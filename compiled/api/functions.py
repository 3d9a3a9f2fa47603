"""The package's functions, which need no client of the caller's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from compiled.api import signatures
from compiled.client import runner
from compiled.client.base import BaseClient
from compiled.client.calls import Steps, made
from compiled.opencl import calls

P = ParamSpec("P")
T = TypeVar("T")


def _function(call: Callable[Concatenate[BaseClient, P], Steps[T]]) -> Callable[P, T]:
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        client = runner.shared()
        return client.run(call(client, *args, **kwargs))

    return signatures.describe(function, call, method=False)


get_or_build = _function(calls.get_or_build)
get_or_build_many = _function(calls.get_or_build_many)
get_or_make = _function(made.get_or_make)
get_routine = _function(calls.get_routine)
