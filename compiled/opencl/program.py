"""A pyopencl.Program that came from a binary, yet answers as one built from source."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import pyopencl as cl
from pyopencl._cl import _Program

from compiled.compilers.opencl import hit
from compiled.errors import CompiledError
from compiled.opencl.inputs import Inputs
from compiled.opencl.served import Served
from compiled.protocol.frames import Fields

if TYPE_CHECKING:
    from compiled.protocol.records import Launch

# The fields of an `ArgumentInfo`, in the order of OpenCL's queries.
_ARGUMENT_FIELDS = "address_qualifier", "access_qualifier", "type_name", "type_qualifier", "name"


class BuiltProgram(cl.Program):
    """`origin` and `passed_through` are as on an Artifact. `parameters` are a routine's."""

    def __init__(self, inner: _Program, inputs: Inputs, origin: str) -> None:
        super().__init__(inner)
        self.inputs = inputs
        self.origin = origin
        self.passed_through = ""
        self.parameters: Mapping[str, int] = {}
        self.device_parameters: Mapping[cl.Device, Mapping[str, int]] = {}  # Twins can differ.
        self.launches: tuple[Launch, ...] = ()  # These are set if a pin was served.
        self.digests: tuple[str, ...] = ()
        self.self_contained = False  # No file or setting outside `inputs` can outdate it.
        self._binaries: list[bytes] = []
        self._logs: dict[cl.Device, str] = {}
        self._kernels: dict[str, dict[cl.Device, Fields]] = {}

    @property
    def closed(self) -> bool:
        """Another name for `self_contained`."""
        return self.self_contained

    def _take_replies(self, built: Mapping[cl.Device, Served]) -> None:
        first = next(iter(built.values()))
        self.parameters, self.launches = first.parameters, first.launches
        self.device_parameters = {device: each.parameters for device, each in built.items()}
        self.digests = tuple(each.digest for each in built.values())
        self.self_contained = all(each.self_contained for each in built.values())
        self._binaries = [each.binary for each in built.values()]
        for device, each in built.items():
            self._logs[device] = each.log.decode(errors="replace")
            for info in each.kernels:
                self._kernels.setdefault(info["name"], {})[device] = info
        warn_of(self._logs)

    def note_own_build(
        self,
        devices: Sequence[cl.Device],
        parameters: Mapping[str, int],
        reason: str,
        self_contained: bool,
    ) -> None:
        self.passed_through = reason
        self.parameters = parameters
        self.device_parameters = dict.fromkeys(devices, parameters)
        self.self_contained = self_contained

    def answers(self, built: Sequence[Served]) -> bool:
        """Whether loading these replies would give this program again."""
        return (self.digests, self.launches) == (tuple(b.digest for b in built), built[0].launches)

    def get_info(self, arg: cl.program_info) -> object:
        source = self.inputs.arguments.source
        if arg == cl.program_info.SOURCE and self.digests and source is not None:
            return source if isinstance(source, str) else source.decode(errors="replace")
        # Asked for them, PoCL would first compile every kernel.
        if arg == cl.program_info.BINARIES and self._binaries:
            return list(self._binaries)
        if arg == cl.program_info.BINARY_SIZES and self._binaries:
            return list(map(len, self._binaries))
        return super().get_info(arg)

    @property
    def binaries(self) -> Any:  # type: ignore[override]
        return self.get_info(cl.program_info.BINARIES)

    @property
    def source(self) -> str:  # type: ignore[override]
        return str(self.get_info(cl.program_info.SOURCE))

    def get_build_info(self, device: cl.Device, param: cl.program_build_info) -> Any:
        if param == cl.program_build_info.LOG and device in self._logs:
            return self._logs[device]
        return self._get_prg().get_build_info(device, param)

    def build(self, *args: Any, **kwargs: Any) -> Self:
        raise CompiledError(
            "this program is built already and is shared through a cache; "
            "call get_or_build with the other options"
        )

    def all_kernels(self) -> Sequence[cl.Kernel]:
        return [self._restored(kernel) for kernel in super().all_kernels()]

    def __getattr__(self, attr: str) -> cl.Kernel:
        # Callers of a cache fetch the same kernel again by design, so pyopencl's warning is off.
        self.__dict__.get("_knl_retrieval_count", {}).clear()
        return self._restored(super().__getattr__(attr))

    def _restored(self, kernel: cl.Kernel) -> cl.Kernel:
        known = self._kernels.get(kernel.function_name, {})
        if not any(
            info.get("attributes")
            or info.get("arguments")
            or not hit.preferred_multiple(kernel, device)
            for device, info in known.items()
        ):
            return kernel
        return _Kernel(self, kernel.function_name).knowing(known)


class _Kernel(cl.Kernel):
    """Answers what a driver forgets of a kernel from a binary, such as its attributes."""

    attributes = ""
    known: Mapping[cl.Device, Fields]

    def knowing(self, known: Mapping[cl.Device, Fields]) -> Self:
        self.known = known
        self.attributes = next(iter(known.values())).get("attributes", "")
        return self

    def get_info(self, param: cl.kernel_info) -> object:
        return self.attributes if param == cl.kernel_info.ATTRIBUTES else super().get_info(param)

    def get_arg_info(self, arg_index: int, param: Any) -> Any:
        arguments = next(iter(self.known.values())).get("arguments", ())
        field = param - cl.kernel_arg_info.ADDRESS_QUALIFIER
        if 0 <= arg_index < len(arguments) and 0 <= field < len(_ARGUMENT_FIELDS):
            return arguments[arg_index][_ARGUMENT_FIELDS[field]]
        return super().get_arg_info(arg_index, param)

    def get_work_group_info(self, param: Any, device: cl.Device) -> Any:
        query = cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE
        if param == query and device in self.known:
            return self.known[device].get("preferred_multiple", 0)
        return super().get_work_group_info(param, device)


def implied_options(context: cl.Context) -> tuple[bytes, ...]:
    """What pyopencl adds to each build: its headers' folder, and options from its settings."""
    added = [*cl._DEFAULT_BUILD_OPTIONS, *cl._DEFAULT_INCLUDE_OPTIONS]
    added += cl._PLAT_BUILD_OPTIONS.get(context.devices[0].platform.name, [])
    added += os.environ.get("PYOPENCL_BUILD_OPTIONS", "").split()
    return tuple(map(os.fsencode, added))


def load(
    context: cl.Context, devices: Sequence[cl.Device], inputs: Inputs, built: Sequence[Served]
) -> BuiltProgram:
    """Raises pyopencl.Error if the driver does not load a binary."""
    inner = hit.load(context, devices, [each.binary for each in built], built[0].flags)
    program = BuiltProgram(inner, inputs, built[0].origin)
    program._take_replies(dict(zip(devices, built, strict=True)))
    return program


def warn_of(logs: Mapping[cl.Device, str]) -> None:
    """Passes on what compilers said, as PyOpenCL does."""
    said = [
        f"Build on {d.name} succeeded, but said:\n\n{log}" for d, log in logs.items() if log.strip()
    ]
    if said:
        cl.compiler_output("\n".join(said))
