"""Compile GPU kernels once.

    program = compiled.get_or_build(context, source, options="-DN=4")

Each name loads its module at first use, so that importing the package costs next to nothing.
"""

from __future__ import annotations

import importlib

from compiled.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from compiled.artifact import Artifact as Artifact
    from compiled.artifact import Spec as Spec
    from compiled.async_client import AsyncClient as AsyncClient
    from compiled.client import Client as Client
    from compiled.client import get_or_build as get_or_build
    from compiled.client import get_or_build_many as get_or_build_many
    from compiled.client import get_routine as get_routine
    from compiled.cuda_module import load_cuda as load_cuda
    from compiled.errors import BuildLimitError as BuildLimitError
    from compiled.errors import CompiledError as CompiledError
    from compiled.errors import CompileError as CompileError
    from compiled.errors import CompilerCrashError as CompilerCrashError
    from compiled.errors import ConfigError as ConfigError
    from compiled.errors import DatabaseError as DatabaseError
    from compiled.errors import DeniedError as DeniedError
    from compiled.errors import ProtocolError as ProtocolError
    from compiled.errors import RequestError as RequestError
    from compiled.errors import UnavailableError as UnavailableError
    from compiled.errors import UnservableError as UnservableError
    from compiled.kernel_cache import KernelCache as KernelCache
    from compiled.program_cache import ProgramCache as ProgramCache
    from compiled.records import Launch as Launch
    from compiled.tensors import shapes as shapes

_MODULES = {
    name: module
    for module, names in {
        "artifact": "Artifact Spec",
        "async_client": "AsyncClient",
        "client": "Client get_or_build get_or_build_many get_routine",
        "cuda_module": "load_cuda",
        "errors": "BuildLimitError CompiledError CompileError CompilerCrashError ConfigError "
        "DatabaseError DeniedError ProtocolError RequestError UnavailableError UnservableError",
        "kernel_cache": "KernelCache",
        "program_cache": "ProgramCache",
        "records": "Launch",
        "tensors": "shapes",
    }.items()
    for name in names.split()
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'compiled' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"compiled.{_MODULES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
