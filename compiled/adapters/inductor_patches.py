"""Looks for code from outside PyTorch that would take part in any compile of this process.

PyTorch's keys cover PyTorch's own files. They do not show that a function, a decomposition, a
lowering or a kernel has been replaced, nor by what.
"""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import itertools
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from . import host, identity

Table = tuple[str, Mapping[Any, Any]]  # with its title

COLLECTIVES = {
    *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
    *("_dtensor", "fsdp", "symm_mem"),
}
OWN_NAMESPACES = {
    *("aten", "prims", "rngprims", "inductor", "inductor_prims", "flex_lib", "profiler", "_native"),
    *("mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed", *COLLECTIVES),
}
# PyTorch, the packages whose functions it takes into its own modules, and these adapters.
_OWN_PACKAGES = {
    *("torch", "torchgen", "functorch", "triton", "sympy", "mpmath", "numpy", "typing_extensions"),
    *("jinja2", "filelock", "optree", "tqdm", __package__, *sys.stdlib_module_names),
}
# The modules whose functions run while a graph is traced and lowered, but not Inductor's output.
_COMPILING = re.compile(
    r"""torch(\.(functional|_tensor|_ops|_meta_registrations|nn\.functional|nn\.attention|autograd
    |_inductor|_functorch|_decomp|_refs|_prims\w*|_higher_order_ops|_subclasses|fx|linalg|special
    |fft|utils\.checkpoint)(?!\.runtime\.compile_tasks\.)(\..*)?)?""",
    re.VERBOSE,
)
_DESCRIPTORS = classmethod, property, functools.partialmethod
# Where code can be registered for a device, under its name or a tuple with that: module and name.
_BY_DEVICE = (
    ("torch._dynamo.device_interface", "device_interfaces"),
    ("torch._inductor.codegen.common", "custom_backend_passes"),
    ("torch._inductor.codegen.common", "device_op_overrides_dict"),
    ("torch._inductor.heuristics.registry", "_HEURISTIC_REGISTRY"),
    ("torch._inductor.template_heuristics.registry", "_TEMPLATE_HEURISTIC_REGISTRY"),
    ("torch._inductor.runtime.static_triton_launcher", "_STATIC_LAUNCHER_REGISTRY"),
)
# Libraries often wrap these, and no graph calls them.
_HARMLESS = "torch.load", "torch.save", "torch.compile", "torch.manual_seed"
# A lookup of this symbol succeeds in every library that is linked to PyTorch's.
_SYMBOL_OF_PYTORCH = "aoti_torch_dtype_float32"


def refuse(what: str) -> NoReturn:
    raise host.UnservedError("inductor-foreign-code", f"{what}, which PyTorch's key does not cover")


def is_own(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in _OWN_PACKAGES or package.startswith("namedtuple_")


def foreign_home(part: Any, nameless: str = "exec", depth: int = 3) -> str | None:
    """Returns the module outside PyTorch that a callable, or one that it wraps, comes from.

    A function that `exec` has made in no module counts as one of the module `nameless`.
    """
    kind = type(part)
    inner: Iterable[Any] = ()
    if issubclass(kind, types.FunctionType):
        home = part.__globals__.get("__name__", nameless)
        inner = [vars(part).get("__wrapped__"), *_captured(part)]
    elif issubclass(kind, staticmethod | classmethod | types.MethodType):
        home, inner = "torch", [part.__func__]
    elif issubclass(kind, functools.partial | functools.partialmethod):
        home, inner = "torch", [part.func, *part.args, *part.keywords.values()]
    elif issubclass(kind, property):
        home, inner = "torch", [part.fget]
    elif issubclass(kind, type | types.BuiltinFunctionType):
        home = part.__module__ or "builtins"
    elif callable(part):
        home = "a mock" if hasattr(kind, "assert_called") else kind.__module__
        inner = [part.__wrapped__] if home == "functools" and hasattr(part, "__wrapped__") else []
    else:
        return None
    if not is_own(home):
        return str(home)
    homes = (foreign_home(each, nameless, depth - 1) for each in inner if depth)
    return next(filter(None, homes), None)


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield cell.cell_contents


def is_custom(operator: Any) -> bool:
    """Whether a table's key is another's operator, whose entry only graphs that call it use."""
    fields = getattr(operator, "__dict__", {})
    name = fields.get("_qualified_op_name") or fields.get("_name") or ""
    return "::" in name and name.partition("::")[0] not in OWN_NAMESPACES


class _Search:
    """Goes through PyTorch's modules, classes and registries, and remembers what it has cleared."""

    def __init__(self) -> None:
        self._module_count = 0
        self._namespaces: list[Table] = []
        self._cleared: dict[int, object] = {}  # It holds each object, so that no id is used again.
        self._cleared_tables: set[int] = set()

    def check(self) -> None:
        if self._module_count != len(sys.modules):
            self._module_count, self._namespaces = len(sys.modules), _namespaces()
        for title, table in itertools.chain(self._namespaces, _registries()):
            if (contents := hash(tuple(map(id, table.values())))) not in self._cleared_tables:
                self._check_table(title, table)
                self._cleared_tables.add(contents)

    def _check_table(self, title: str, table: Mapping[Any, Any]) -> None:
        # Inductor writes many of its own methods and patterns with `exec`.
        nameless = "torch" if title.startswith(("torch._inductor", "Inductor's pat")) else "exec"
        for name, part in list(table.items()):
            if id(part) in self._cleared or not (callable(part) or type(part) in _DESCRIPTORS):
                continue
            if not (home := foreign_home(part, nameless)):
                self._cleared[id(part)] = part
            elif not is_custom(name) and f"{title}.{name}" not in _HARMLESS:
                refuse(f"{home} has put its own code into {title}, as {name}")


_search = _Search()


def _namespaces() -> list[Table]:
    modules = [(n, m) for n, m in dict(sys.modules).items() if m and _COMPILING.fullmatch(n)]
    classes = {
        each: f"{each.__module__}.{each.__name__}"
        for name, module in modules
        for each in list(vars(module).values())
        if issubclass(type(each), type) and each.__module__ in (name, "torch")
    }
    return [(n, vars(m)) for n, m in modules] + [(n, vars(each)) for each, n in classes.items()]


def _registries() -> Iterator[Table]:
    from torch import _decomp, _functorch, _inductor
    from torch._inductor import decomposition, lowering
    from torch._inductor.codegen import common
    from torch._inductor.virtualized import V

    for table in *_decomp.global_decomposition_table.values(), decomposition.select_decomp_table():
        yield "the decompositions", table
    yield "Inductor's lowerings", lowering.lowerings
    yield "Inductor's lowerings", getattr(lowering, "user_lowerings", {})
    yield "the Python dispatcher", dict(enumerate(_python_dispatcher()))
    for each in V.choices, *vars(V.choices).get("_choices", ()):  # It may be made up of several.
        yield "Inductor", {"its choices": type(each)}
    for device in "cpu", "cuda":
        yield "Inductor's back ends", vars(common.device_codegens[device])
    for module, name in _BY_DEVICE:
        yield f"{module}.{name}", dict(_for_our_devices(getattr(sys.modules.get(module), name, {})))
    yield "Inductor's patterns", dict(enumerate(_pattern_functions()))
    for config in _inductor.config, _functorch.config:
        yield config.__name__, dict(_chosen_values(config))


def _for_our_devices(table: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for key, value in table.items():
        device = key[1] if isinstance(key, tuple) else key
        if device is None or device.partition(":")[0] in ("cpu", "cuda"):
            yield key, value if callable(value) else type(value)


def _python_dispatcher() -> Iterator[Any]:
    from torch import _ops

    for packet in *vars(_ops.ops.aten).values(), *vars(_ops.ops.prims).values():
        for overload in vars(packet).values() if type(packet) is _ops.OpOverloadPacket else ():
            if isinstance(overload, _ops.OpOverload):
                yield from overload.py_kernels.values()


def _pattern_functions() -> Iterator[Any]:
    from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad
    from torch._inductor.pattern_matcher import PatternMatcherPass
    from torch.utils._pytree import tree_leaves

    modules = pre_grad, joint_graph, post_grad
    held = [x for module in modules for n, x in vars(module).items() if "pattern" in n.lower()]
    for each in tree_leaves(held):
        if isinstance(each, PatternMatcherPass):
            for entry in itertools.chain(*each.patterns.values()):
                yield from vars(entry).values()


def _chosen_values(config: Any) -> Iterator[tuple[str, Any]]:
    """Reads the entries themselves, since a plain read copies a default into the config."""
    for name, entry in config._config.items():
        value = entry.user_override
        value = value.get() if isinstance(value, contextvars.ContextVar) else value
        yield name, value
        if isinstance(value, list | tuple):
            yield from ((f"{name}[{number}]", item) for number, item in enumerate(value))


def _registrations(operator: str) -> list[tuple[str, str]]:
    """Returns the dispatch key and the source file of each active kernel."""
    import torch

    pattern = r"(?m)^([\w\[\]]+): registered at (?!/dev/null)(.*?):\d+"
    return re.findall(pattern, torch._C._dispatch_dump(operator))


def check_python_kernels(operator: str, *, is_traced: bool) -> None:
    """Raises if Python code from outside PyTorch stands behind one of PyTorch's operators."""
    import torch
    from torch._library.custom_ops import OPDEFS

    home = torch.__path__[0] + "/"
    for key, file in _registrations(operator):
        # `torch.library`'s functions name their own file. PyTorch uses them for its collectives,
        # whose formulas have been traced by the time that Inductor gets a graph.
        is_anyones = file == home + "library.py" and (is_traced or operator.startswith("aten::"))
        if is_anyones or (file.endswith(".py") and not file.startswith(home)):
            refuse(f"{operator} has a kernel for {key} that was registered from Python")
    for function in vars(OPDEFS[operator]).values() if operator in OPDEFS else ():
        if module := foreign_home(function):
            refuse(f"{module} has registered code for {operator}")


@functools.cache
def _is_extension(path: str) -> bool:
    """Whether a mapped file is a library that builds on PyTorch, other than one of Inductor's."""
    import torch
    from torch._inductor.runtime.runtime_utils import cache_dir

    own = tuple(os.path.realpath(each) + "/" for each in (torch.__path__[0], cache_dir()))
    if ".so" in path and not (path.startswith(own) or re.search(r"/lib(torch[_.]|shm\.)", path)):
        with contextlib.suppress(OSError):
            return hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), _SYMBOL_OF_PYTORCH)
    return False


@functools.lru_cache(maxsize=1)
def _native_override(extensions: tuple[str, ...]) -> str | None:
    """Describes a kernel that an extension has registered for one of PyTorch's own operators."""
    import torch

    own = re.search(r"registered at (.*?/)build/", torch._C._dispatch_dump("aten::sin"))
    for name in torch._C._dispatch_get_all_op_names() if extensions else ():
        for _, file in _registrations(name) if name.partition("::")[0] in OWN_NAMESPACES else ():
            if not (file.endswith(".py") or (own and file.startswith(own[1]))):
                return f"{file} has registered a kernel for {name}"
    return None


def check() -> None:
    """Raises UnservedError for the first code from outside PyTorch that it finds."""
    import torch
    from torch.overrides import _get_current_function_mode_stack
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    for mode in *_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack():
        if not is_own(type(mode).__module__):
            refuse(f"the mode {type(mode).__name__} is active")
    for namespace, name, key in (each.split("/") for each in list(torch.library._impls)):
        if namespace == "aten" and key != "Meta":
            check_python_kernels(f"aten::{name}", is_traced=True)
    if override := _native_override(tuple(filter(_is_extension, identity.mapped_files()))):
        refuse(override)
    _search.check()
