"""Ready-to-launch kernels, by algorithm and problem."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from compiled.client.base import BaseClient
from compiled.client.calls import Steps
from compiled.compilers.options import GivenOptions
from compiled.errors import RequestError, unknown
from compiled.opencl.calls import get_routine

if TYPE_CHECKING:
    import pyopencl as cl

    from compiled.opencl.program_cache import ProgramCache


class ReadyKernel(NamedTuple):
    """A kernel with its sizes. Like any OpenCL kernel, it is for one thread at a time."""

    kernel: Any
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None

    def __call__(self, queue: Any, *arguments: Any, **options: Any) -> Any:
        return self.kernel(queue, self.global_size, self.local_size, *arguments, **options)


class KernelCache:
    """Maps (algorithm, problem config) to the kernels that solve it, in launch order.

    If either part of the key is empty, a kernel is made but not kept. Programs are kept by (name,
    options) in `programs`, so kernels share them. Without `programs`, only `insert` can add.
    """

    def __init__(self, programs: ProgramCache | None = None) -> None:
        self._programs = programs
        self._kernels: dict[tuple[str, Hashable], dict[int, ReadyKernel]] = {}

    @staticmethod
    def for_context(context: cl.Context) -> KernelCache:
        """Return the kernel cache that goes with the global program cache of `context`."""
        from compiled.opencl.program_cache import ProgramCache

        return ProgramCache.for_context(context).companion(KernelCache)

    @property
    def programs(self) -> ProgramCache:
        """The cache of the programs that the kernels come from."""
        if self._programs is None:
            raise RequestError("this cache has no OpenCL context; see KernelCache.for_context")
        return self._programs

    def add(
        self,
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
    ) -> ReadyKernel:
        """Make `kernel` from the program of that name and options, which is built from `source`
        if that is given, and else must have been added or be a routine. `index` is as for `insert`.
        """
        client = self.programs.client
        made = client.run(self.make(client, program, kernel, source, options))
        return self.insert(algorithm, config, made, global_size, local_size, index=index)

    def make(
        self,
        client: BaseClient,
        program: str,
        kernel: str,
        source: str | bytes | None,
        options: GivenOptions,
    ) -> Generator[Any, Any, cl.Kernel]:
        """Make a kernel without keeping it, as a call for the `run` method of either client."""

        if source is not None:
            built = yield from self.programs.obtain(client, program, source, options)
        elif (held := self.programs.get(program, options)) is not None:
            built = held
        else:
            built = yield from get_routine(client, self.programs.context, program, options=options)
        kernels = {each.function_name: each for each in built.all_kernels()}
        if kernel not in kernels:
            raise RequestError(f"{program}: {unknown('kernel', kernel, kernels)}")
        return kernels[kernel]

    def insert(
        self,
        algorithm: str,
        config: Hashable,
        kernel: Any,
        global_size: Sequence[int],
        local_size: Sequence[int] | None = None,
        *,
        index: int | None = None,
    ) -> ReadyKernel:
        """Keep a kernel that is made already, in place of the one at `index`, or else last."""
        local = None if local_size is None else tuple(local_size)
        ready = ReadyKernel(kernel, tuple(global_size), local)
        if not 1 <= len(ready.global_size) == len(local or ready.global_size) <= 3:
            raise RequestError(f"the sizes {ready.global_size} and {local} do not go together")
        if index is not None and index < 0:
            raise RequestError(f"an index cannot be {index}")
        if algorithm and config not in ("", (), None):
            kernels = self._kernels.setdefault((algorithm, config), {})
            kernels[max(kernels, default=-1) + 1 if index is None else index] = ready
        return ready

    def get(self, algorithm: str, config: Hashable) -> list[ReadyKernel]:
        """Return the kernels of one key in launch order; the list is empty if there are none."""
        kernels = self._kernels.get((algorithm, config), {}).copy()
        return [kernels[index] for index in sorted(kernels)]

    def has(self, algorithm: str, config: Hashable) -> bool:
        """Return whether any kernel is kept under this key."""
        return bool(self._kernels.get((algorithm, config)))

    def clear(self, algorithm: str | None = None, config: Hashable = None) -> None:
        """Forget the kernels of one key, of one algorithm, or all. Programs stay."""
        for key in list(self._kernels):
            if algorithm in (None, key[0]) and config in (None, key[1]):
                self._kernels.pop(key, None)

    def add_program(self, name: str, program: cl.Program, options: GivenOptions = "") -> None:
        """Keep a built program, so that `add` can make kernels from it."""
        self.programs.insert(name, program, options)

    def get_program(self, name: str, options: GivenOptions = "") -> cl.Program | None:
        """Return the program under this name and options, if there is one."""
        return self.programs.get(name, options)

    def has_program(self, name: str, options: GivenOptions = "") -> bool:
        """Return whether a program is kept under this name and options."""
        return self.get_program(name, options) is not None


def kernel_cache(client: BaseClient, context: cl.Context) -> Steps[KernelCache]:
    """The context's kernel cache. Only its `add` can block; `add_kernel` does the same here."""
    yield from ()
    return KernelCache.for_context(context)


def add_kernel(
    client: BaseClient,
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
    made = yield from cache.make(client, program, kernel, source, options)
    return cache.insert(algorithm, config, made, global_size, local_size, index=index)
