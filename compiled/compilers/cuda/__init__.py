"""The CUDA back end: NVRTC, through cuda-bindings."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from compiled.compilers import rtc
from compiled.compilers.interface import Options, Product
from compiled.compilers.job import Job
from compiled.compilers.scan import BOM, scan
from compiled.errors import UnservableError
from compiled.protocol.records import Device, KernelInfo

_ARCHITECTURE = r"(sm|compute|lto)_(native|\d+)([af]?)"
_WORDS = (
    "relocatable-device-code|rdc|device-c|dc|device-w|dw|extensible-whole-program|ewp|"
    "device-debug|G|generate-line-info|lineinfo|dopt|Ofast-compile|Ofc|maxrregcount|ftz|"
    "prec-sqrt|prec-div|fmad|use_fast_math|extra-device-vectorization|modify-stack-limit|"
    "dlink-time-opt|dlto|gen-opt-lto|jump-table-density|jtd|no-cache|frandom-seed|"
    "no-source-include|std|builtin-move-forward|builtin-initializer-list|disable-warnings|w|"
    "Werror|warning-as-error|restrict|device-as-default-execution-space|default-device|"
    "device-int128|device-float128|optimization-info|opt-info|display-error-number|err-no|"
    "no-display-error-number|no-err-no|diag-error|diag-suppress|diag-warn|brief-diagnostics|brief|"
    "split-compile|minimal|version-ident|dQ|device-stack-protector"
)
_FOR_PTXAS = r"(?:-v|--verbose|-O\d|--opt-level=\d|--?warn-[\w-]+|-d[ls]cm=\w+)"


class Cuda(rtc.RuntimeCompiler):
    name = "cuda"
    platform = "NVRTC"
    vendor = "NVIDIA Corporation"
    reads_bom = False
    toolkit_names = (
        *(
            b"cooperative_groups",
            b"cooperative_groups.h",
            b"crt",
            b"cub",
            b"cuda",
            b"nv",
            b"thrust",
        ),
        *(b"cuda_%s.h" % each for each in (b"bf16", b"fp16", b"fp4", b"fp6", b"fp8", b"pipeline")),
    )
    example = "sm_90"
    device_nodes = ("nvidia*", "dxg")
    gpu_nodes = ("nvidia[0-9]*",)
    file_ending = ".cu"
    architecture_options = (b"-arch", b"--gpu-architecture")
    supported = (
        rf"(?s)-[DU].*|--?(?:{_WORDS})(?:=[\w+,-]+)?"
        rf"|(?:-Xptxas|--ptxas-options)(?:={_FOR_PTXAS}(?:,{_FOR_PTXAS})*)?|{_FOR_PTXAS}"
    ).encode()
    debug = (b"-G", b"--device-debug", b"-lineinfo", b"--generate-line-info")
    loading_variables = (b"LD_LIBRARY_PATH", b"CUDA_HOME", b"CUDA_PATH")
    selecting_variables = (b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER")
    variables = (*loading_variables, *selecting_variables, b"NVRTC_", b"__NVRTC_")

    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        options = super().parse(given)  # NVRTC also takes -I=folder
        return options._replace(folders=tuple(each.removeprefix(b"=") for each in options.folders))

    def has_hardware(self) -> bool:
        return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")

    def names_architecture(self, text: str) -> bool:
        return text.lower().startswith(("sm_", "compute_", "lto_"))

    def architecture(self, known: Sequence[Device], name: str, local: Device | None) -> Device:
        name = name.replace("native", local.architecture.removeprefix("sm_")) if local else name
        name = f"sm_{name}" if name[:1].isdigit() else name
        match = re.fullmatch(_ARCHITECTURE, name)
        exists = match and int(match[2]) >= {"": 0, "a": 90, "f": 100}[match[3]]
        return self.variant(known, f"sm_{match[2]}" if match and exists else "", name)

    def own_header(self, name: bytes) -> bool:
        return True  # NVRTC looks in no folder but those that it is given

    def missing_own_header(self, log: str) -> bool:
        return "open source file" in log

    def prepare(self, scratch: Path, library: bytes) -> None:
        super().prepare(scratch, library)
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # newer versions of NVRTC keep a cache there too

    @functools.cache  # noqa: B019 (there is one instance)
    def architectures(self) -> list[Device]:
        from compiled.base import libraries

        nvrtc = _nvrtc()
        _, major, minor = nvrtc.nvrtcVersion()
        _, numbers = nvrtc.nvrtcGetSupportedArchs()
        _, program = nvrtc.nvrtcCreateProgram(b"", b"", 0, [], [])
        nvrtc.nvrtcCompileProgram(program, 0, [])  # this loads the built-in functions
        nvrtc.nvrtcDestroyProgram(program)
        folders = () if _has_bundled_headers() else _installed_headers()
        files = [*libraries.mapped(rb"libnvrtc")[::-1], *map(os.fsencode, folders)]
        headers = rtc.tree_digest(folders)
        return [self.describe(f"sm_{n}", f"{major}.{minor}", files, headers) for n in numbers]

    def devices(self) -> list[Device]:
        if not self.has_hardware():
            return []
        from cuda.bindings import driver

        try:
            if driver.cuInit(0)[0]:
                return []
        except RuntimeError:  # no libcuda
            return []
        model, kinds, found = self.architectures()[0], driver.CUdevice_attribute, []
        for index in range(driver.cuDeviceGetCount()[1]):
            _, handle = driver.cuDeviceGet(index)
            major, minor, *place = (
                driver.cuDeviceGetAttribute(getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{n}"), handle)[1]
                for n in (
                    *("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"),
                    *("PCI_DOMAIN_ID", "PCI_BUS_ID", "PCI_DEVICE_ID"),
                )
            )
            gpu = msgspec.structs.replace(
                model,
                name=driver.cuDeviceGetName(256, handle)[1].partition(b"\0")[0].decode(),
                architecture=f"sm_{major}{minor}",
                index=index,
                slot="pci-" + "-".join(map(str, place)),
            )
            found.append(gpu)
        return found

    def compile(
        self, job: Job, device: Device, *, export: bool = True, may_load: bool = True
    ) -> Product:
        nvrtc = _nvrtc()
        form, _, number = device.architecture.partition("_")
        lto = form == "lto" or not {b"-dlto", b"--dlink-time-opt"}.isdisjoint(job.flags)
        options = [f"-arch={'sm' if form == 'sm' else 'compute'}_{number}".encode()]
        options += (b"-I" + folder for folder in job.folders)
        needs_toolkit = not (job.without_toolkit or scan(job.source).self_contained)
        toolkit = _toolkit(self.scratch) if needs_toolkit else ()
        options += (b"-I" + os.fsencode(folder) for folder in toolkit)
        if form == "lto" and b"-dlto" not in job.flags:
            options.append(b"-dlto")
        options += job.flags
        source = job.source.removeprefix(BOM)
        _, program = nvrtc.nvrtcCreateProgram(source, rtc.SOURCE_NAME, 0, [], [])
        try:
            for expression in job.names:
                nvrtc.nvrtcAddNameExpression(program, expression)
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _output(program, "ProgramLog").rstrip(b"\0")
            for folder in toolkit:
                log = log.replace(os.fsencode(folder), b"<toolkit>")
            if self.scratch and re.search(rb"(?m)^<toolkit>.*open source file", log):
                raise UnservableError(
                    "the toolkit needs a header of the caller's", reason="system-header"
                )
            if status.name.endswith(("COMPILATION", "INVALID_OPTION", "EXPRESSION_NOT_VALID")):
                raise self.rejected(log, options=status.name.endswith("OPTION"))
            if status:
                text = f"NVRTC failed with {status.name}: {log.decode(errors='replace')}"
                raise UnservableError(text, reason="driver-error")
            ptx = _output(program, "PTX")
            kind = "LTOIR" if lto else "PTX" if form == "compute" else "CUBIN"
            optix = not {b"-optix-ir", b"--optix-ir"}.isdisjoint(job.flags)
            if not (binary := _output(program, "OptiXIR" if optix else kind)):
                raise self.rejected(log + b"\nthese options leave no binary", options=True)
            lowered = {
                each.decode(): nvrtc.nvrtcGetLoweredName(program, each)[1].decode()
                for each in job.names
            }
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        kernels = re.findall(rb"(?m)^(?:\.\w+ )*\.entry ([\w$]+)", ptx)
        return Product(binary, log, tuple(KernelInfo(k.decode()) for k in kernels), lowered)


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        what = "cuda-bindings" if isinstance(error, ImportError) else "libnvrtc"
        raise UnservableError(
            f"CUDA builds need {what}, which cannot be loaded; "
            "install it with: pip install 'compiled-daemon[cuda]'",
            reason="no-compiler",
        ) from None
    return nvrtc


def _output(program: Any, what: str) -> bytes:
    _, size = getattr(_nvrtc(), f"nvrtcGet{what}Size")(program)
    data = bytearray(size)
    if size:
        getattr(_nvrtc(), f"nvrtcGet{what}")(program, data)
    return bytes(data)


def _has_bundled_headers() -> bool:
    """Newer versions of NVRTC carry the toolkit's headers in their own files."""
    try:
        status, info, _ = _nvrtc().nvrtcGetBundledHeadersInfo()
    except (AttributeError, RuntimeError):
        return False
    return not status and bool(info.available)


def _installed_headers() -> tuple[Path, ...]:
    from cuda import pathfinder

    found = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return tuple(dict.fromkeys(Path(each).resolve() for each in found if each))


@functools.cache
def _own_scratch() -> tempfile.TemporaryDirectory[str]:
    import atexit

    folder = tempfile.TemporaryDirectory(prefix="compiled-")
    atexit.register(folder.cleanup)
    return folder


@functools.cache
def _toolkit(scratch: Path | None) -> tuple[Path, ...]:
    """The folders of the toolkit's headers."""
    if not _has_bundled_headers():
        return _installed_headers()
    folder = (scratch or Path(_own_scratch().name)) / "toolkit"
    status, why = _nvrtc().nvrtcInstallBundledHeaders(os.fsencode(folder), 0)
    if status:
        raise UnservableError(f"cannot unpack NVRTC's headers: {why}", reason="worker-error")
    return folder, folder / "cccl"


BACKEND = Cuda()
