"""Compile GPU kernels once.

    program = compiled.get_or_build(context, source, options="-DN=4")

Each name loads its module at first use, so that importing the package costs next to nothing.
"""

from __future__ import annotations

import importlib

from compiled import aliases
from compiled.version import __version__ as __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from compiled.api.async_client import AsyncClient as AsyncClient
    from compiled.api.client import Client as Client
    from compiled.api.functions import get_or_build as get_or_build
    from compiled.api.functions import get_or_build_many as get_or_build_many
    from compiled.api.functions import get_routine as get_routine
    from compiled.api.made import get_or_make as get_or_make
    from compiled.client.artifact import Artifact as Artifact
    from compiled.client.artifact import Spec as Spec
    from compiled.cuda.module import load_cuda as load_cuda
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
    from compiled.opencl.kernel_cache import KernelCache as KernelCache
    from compiled.opencl.program_cache import ProgramCache as ProgramCache
    from compiled.protocol.records import Launch as Launch
    from compiled.protocol.tensors import shapes as shapes

_MODULES = {
    name: module
    for module, names in {
        "client.artifact": "Artifact Spec",
        "api.async_client": "AsyncClient",
        "api.client": "Client",
        "api.functions": "get_or_build get_or_build_many get_routine",
        "api.made": "get_or_make",
        "cuda.module": "load_cuda",
        "errors": "BuildLimitError CompiledError CompileError CompilerCrashError ConfigError "
        "DatabaseError DeniedError ProtocolError RequestError UnavailableError UnservableError",
        "opencl.kernel_cache": "KernelCache",
        "opencl.program_cache": "ProgramCache",
        "protocol.records": "Launch",
        "protocol.tensors": "shapes",
    }.items()
    for name in names.split()
}
__all__ = list(_MODULES)

aliases.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if f"compiled.{name}" in aliases.MODULES:
            return importlib.import_module(f"compiled.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'compiled' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"compiled.{_MODULES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
