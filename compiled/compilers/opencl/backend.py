"""OpenCL behind the interface of a back end."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from compiled.compilers.interface import Backend, Environment, Observing, Options, Product
from compiled.compilers.job import Job
from compiled.compilers.opencl import environment as rules
from compiled.compilers.opencl import intel, nvidia, options, pocl, variables
from compiled.compilers.options import extend
from compiled.errors import UnservableError
from compiled.protocol.records import Device, KernelInfo

_PLAIN_OPTIONS = re.compile(rb"(?:(?!-I *[=-])[\w =./,+-])*")  # All drivers read these alike.
SPIRV = (b"\x03\x02\x23\x07", b"\x07\x23\x02\x03")  # how it begins, in either byte order


class OpenCL(Backend):
    name = "opencl"
    device_nodes = ("nvidia*", "dri", "kfd", "dxg", "accel", "mali*")
    gpu_nodes = ("nvidia[0-9]*", "dri/*", "kfd", "accel/*")
    file_ending = ".cl"
    steps = ("compile", "link")
    trial_source = b"kernel void trial(global int *out) { *out = 1; }"
    variables = variables.SENT

    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        return options.parse(given if isinstance(given, bytes) else tuple(given))

    def implied_options(self, given: tuple[bytes, ...]) -> tuple[bytes, ...]:
        folder = variables.pyopencl_folder()
        return extend(options.separated(given), (b"-I", folder + b"/cl") if folder else ())

    def relevant(self, environment: Environment) -> Environment:
        return rules.relevant(environment)

    def steering(self, device: Device, environment: Environment) -> Environment:
        return rules.steering(_family(device), device.type == "cpu", environment)

    def source_name(self, device: Device) -> bytes:
        names = {pocl.PLATFORM: pocl.SOURCE_NAME, nvidia.PLATFORM: b"<kernel>"}
        return names.get(_family(device), b"input.cl")

    def admitted(self, theirs: Environment, own: Environment) -> Environment:
        return rules.admitted(theirs, own)

    def loading(self, files: Sequence[bytes], environment: Environment) -> Environment:
        driver, *linked = files
        others = tuple(item for item in environment if not item.startswith(b"OCL_ICD_"))
        others += (b"OCL_ICD_VENDORS=" + driver,)
        return super().loading(linked, others) if linked else others

    def caller_variables(self) -> Environment:
        return variables.of_this_process()

    def watched(self, environment: Environment) -> list[bytes]:
        return super().watched(environment) + rules.icd_files(environment)

    def driver_cache(self, device: Device, environment: Environment) -> tuple[str, ...]:
        if pocl.runs(device):
            switches = b"POCL_KERNEL_CACHE", b"POCL_WORK_GROUP_SPECIALIZATION"
            return () if any(pocl.is_off(each, environment) for each in switches) else pocl.CACHE
        if device.platform == nvidia.PLATFORM and nvidia.CACHE_OFF + b"1" not in environment:
            return nvidia.CACHE
        return ()

    def check_source(self, source: bytes) -> None:
        if source.startswith(SPIRV):
            raise UnservableError("SPIR-V is left to the driver", reason="spir-v")

    def needs_linker(self, device: Device) -> bool:
        return pocl.runs(device)

    def has_full_export(self, device: Device) -> bool:
        return pocl.runs(device)

    def moves_files(self, device: Device) -> bool:
        return pocl.runs(device)

    def check_options(self, device: Device, given: bytes) -> None:
        if _PLAIN_OPTIONS.fullmatch(given):
            return
        version = pocl.major_version(device.platform_version)
        spaces_only = version > 0 or device.platform == "Oclgrind" or "Intel" in device.platform
        options.check_raw(given, spaces_only=spaces_only, strips_quotes=not 0 < version < 4)

    def binary_for(self, device: Device, environment: Environment, binary: bytes) -> bytes:
        if pocl.is_off(b"POCL_KERNEL_CACHE", environment) and pocl.runs(device):
            return pocl.with_private_folder(binary)
        return binary

    def searchable(self, device: Device, folder: bytes) -> bytes:
        old_pocl = 0 < pocl.major_version(device.platform_version) < 4
        splits_at_spaces = old_pocl or device.platform == "Oclgrind"
        return re.sub(rb"\s", b"~", folder) if splits_at_spaces else folder

    def log_for(
        self, device: Device, log: bytes, job: Job, given: bytes | Sequence[bytes]
    ) -> bytes:
        if log and "Intel" in device.platform:
            return intel.with_options(
                log, job.flags, given if isinstance(given, bytes) else b" ".join(given)
            )
        return log

    def launched_kernel(self, path: str) -> str | None:
        match = pocl.LAUNCH.fullmatch(path)
        return match[1] if match else None

    def launch_paths(self, kernel: KernelInfo, sizes: Sequence[Sequence[int]] | None) -> list[str]:
        return pocl.launch_paths(kernel, sizes)

    def launch_folder(self, device: Device, binary: bytes) -> str:
        return pocl.folder_of(binary) if pocl.runs(device) and device.type == "cpu" else ""

    def native_binary(self, device: Device, files: Mapping[str, bytes]) -> bytes:
        if device.platform != nvidia.PLATFORM or not files:
            return b""
        return nvidia.cubin_in(next(iter(files.values())))

    def start_driver(self, device: Device) -> None:
        from compiled.compilers.opencl import identity

        identity.handle(device)

    def prepare(self, scratch: Path, library: bytes) -> None:
        super().prepare(scratch, library)
        pocl.prepare(scratch)
        nvidia.prepare(scratch)
        # The daemon is the cache, and a second one in each worker would only grow.
        os.environ.update(NEO_CACHE_PERSISTENT="0", MESA_SHADER_CACHE_DISABLE="true")
        if library:
            # Other drivers would only add start-up time and take GPU memory.
            (scratch / "vendors").mkdir()
            (scratch / "vendors" / "driver.icd").write_bytes(library)
            os.environ["OCL_ICD_VENDORS"] = str(scratch / "vendors")
            os.environ.pop("OCL_ICD_FILENAMES", None)
        import ctypes

        from compiled.compilers.opencl import driver  # noqa: F401 (A worker fails here, or starts.)

        # Importing PyOpenCL has pointed its loader at the drivers in its own folder.
        if (home := os.environb.get(variables.PYOPENCL[:-1])) is not None:
            os.environb[b"PYOPENCL_HOME"] = home or bytes(scratch)
        # Once these are loaded, they are what the driver links, wherever it would have looked.
        for path in filter(None, os.environb.get(self.libraries_variable, b"").split(b":")):
            ctypes.CDLL(os.fsdecode(path))

    def devices(self) -> list[Device]:
        from compiled.compilers.opencl import identity

        return [device for device, _ in identity.devices()]

    def compile(
        self,
        job: Job,
        device: Device,
        *,
        export: bool = True,
        may_load: bool = True,
        observing: Observing = nullcontext,
    ) -> Product:
        from compiled.compilers.opencl import driver

        return driver.compile_job(
            job, device, self.scratch, observing, full_export=export, may_load=may_load
        )

    def launch_code(
        self, device: Device, binary: bytes, flags: Sequence[bytes], path: str
    ) -> bytes:
        from compiled.compilers.opencl import loaded

        assert self.scratch
        return loaded.launch_code(self.scratch, device, binary, flags, path)

    def clblast_programs(
        self, device: Device, options: bytes | None
    ) -> Sequence[tuple[str, str, bytes, bytes]]:
        from compiled.compilers.opencl import clblast, identity

        return clblast.learn(identity.handle(device).int_ptr, options)

    def same_kernels(
        self,
        device: Device,
        binaries: Sequence[bytes],
        flags: Sequence[bytes],
        files: Mapping[str, bytes],
    ) -> bool:
        from compiled.compilers.opencl import loaded

        return loaded.same_kernels(device, binaries, flags, files)


def _family(device: Device) -> str:
    """Returns the name that the device's platform has, unless a user has changed it."""
    return pocl.PLATFORM if pocl.runs(device) else device.platform


BACKEND = OpenCL()
