"""The names that released modules had, which programs, pickles and other processes still use.

Nothing is imported until an old name is asked for.
"""

from __future__ import annotations

import importlib
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any

MODULES = {
    "compiled.artifact": "compiled.client.artifact",
    "compiled.async_client": "compiled.api.async_client",
    "compiled.calls": "compiled.client.calls",
    "compiled.cuda_module": "compiled.cuda.module",
    "compiled.kernel_cache": "compiled.opencl.kernel_cache",
    "compiled.messages": "compiled.protocol.messages",
    "compiled.program": "compiled.opencl.program",
    "compiled.program_cache": "compiled.opencl.program_cache",
    "compiled.records": "compiled.protocol.records",
    "compiled.tensors": "compiled.protocol.tensors",
    # Layers that are built already start the daemon by this name.
    "compiled.transport": "compiled.client.transport",
    "compiled.transport.autostart": "compiled.client.transport.autostart",
    # Dask sends functions to its workers by the name of their module.
    "compiled_daemon.fleet": "compiled_daemon.build.dask",
    "compiled_daemon.fleet.node": "compiled_daemon.build.dask.node",
    "compiled_daemon.fleet.relay": "compiled_daemon.build.dask.relay",
}
# Values whose released module still exists, or that one part hands out on behalf of a later one.
VALUES = {
    "Client": "compiled.api.client",
    "default": "compiled.api.client",
    "get_or_build": "compiled.api.functions",
    "get_or_build_many": "compiled.api.functions",
    "get_routine": "compiled.api.functions",
    "KernelCache": "compiled.opencl.kernel_cache",
}


def value(name: str) -> Any:
    return getattr(importlib.import_module(VALUES[name]), name)


class _Importer:
    """Gives the module of today for an old name, in an import and under `python -m`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An empty module will do, since `exec_module` replaces it."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])

    def get_code(self, name: str) -> CodeType:
        program = f"import runpy; runpy.run_module({MODULES[name]!r}, run_name='__main__')"
        return compile(program, name, "exec")


def install() -> None:
    # It goes first, or a module below an old package's name would be loaded a second time.
    sys.meta_path.insert(0, _Importer())
