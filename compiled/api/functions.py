"""The package's functions, which need no client of the caller's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from compiled.api import signatures
from compiled.client import runner
from compiled.client.base import BaseClient
from compiled.client.steps import Steps
from compiled.opencl import calls

P = ParamSpec("P")
T = TypeVar("T")


def as_function(call: Callable[Concatenate[BaseClient, P], Steps[T]]) -> Callable[P, T]:
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        client = runner.shared()
        return client.run(call(client, *args, **kwargs))

    function.__module__ = "compiled"
    return signatures.describe(function, call, method=False)


get_or_build = as_function(calls.get_or_build)
get_or_build_many = as_function(calls.get_or_build_many)
get_routine = as_function(calls.get_routine)
