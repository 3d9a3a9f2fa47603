"""The kernel cache, for callers of either client."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from compiled.calls import Steps
from compiled.calls.artifacts import Policy
from compiled.kernel_cache import KernelCache, ReadyKernel
from compiled.options import GivenOptions

if TYPE_CHECKING:
    import pyopencl as cl


def kernel_cache(_: Policy, context: cl.Context) -> Steps[KernelCache]:
    """The context's kernel cache. Only its `add` can block; `add_kernel` does the same here."""
    yield from ()
    return KernelCache.for_context(context)


def add_kernel(
    policy: Policy,
    context: cl.Context,
    algorithm: str,
    config: Hashable,
    program: str,
    kernel: str,
    global_size: Sequence[int],
    local_size: Sequence[int] | None = None,
    *,
    source: str | bytes | None = None,
    options: GivenOptions = "",
    index: int | None = None,
) -> Steps[ReadyKernel]:
    """`KernelCache.add` on the context's cache."""
    cache = KernelCache.for_context(context)
    made = yield from cache.make(policy, program, kernel, source, options)
    return cache.insert(algorithm, config, made, global_size, local_size, index=index)
