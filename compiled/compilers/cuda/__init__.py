"""The CUDA back end: NVRTC 12 or 13."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from compiled.compilers import rtc, verbatim
from compiled.compilers.cuda import installation
from compiled.compilers.interface import Environment, Observing, Options, Product
from compiled.compilers.job import Job
from compiled.compilers.nvvm import NVVM_VARIABLES
from compiled.compilers.scan import BOM, scan
from compiled.errors import CompileError, UnservableError
from compiled.protocol.records import Device, KernelInfo, LoadedFile

if TYPE_CHECKING:
    from compiled.compilers.cuda.nvrtc import Library

_ARCHITECTURE = r"(sm|compute|lto)_(native|\d+)([af]?)"
# The options of nvrtc.h that write no file and read only headers: those with a value, and others.
_WITH_VALUE = (
    "relocatable-device-code|rdc|dopt|Ofast-compile|Ofc|maxrregcount|ftz|prec-sqrt|prec-div|fmad|"
    "modify-stack-limit|jump-table-density|jtd|frandom-seed|std|builtin-move-forward|"
    "builtin-initializer-list|Werror|warning-as-error|fmax-errors|optimization-info|opt-info|"
    "diag-error|diag-suppress|diag-warn|brief-diagnostics|brief|brief-diag|split-compile|"
    "version-ident|dQ|tile-preview|fdevice-sanitize|cuda-api-version|ext-desc-string"
)
_WITHOUT_VALUE = (
    "device-c|dc|device-w|dw|extensible-whole-program|ewp|device-debug|G|generate-line-info|"
    "lineinfo|use_fast_math|fno-signed-zeros|ffinite-math-only|extra-device-vectorization|"
    "dlink-time-opt|dlto|gen-opt-lto|optix-ir|no-cache|no-source-include|disable-warnings|w|"
    "Wreorder|Wconversion|restrict|device-as-default-execution-space|default-device|device-int128|"
    "device-float128|display-error-number|err-no|no-display-error-number|no-err-no|minimal|"
    "device-stack-protector|utf-8|enable-tile|simt-only|default-tile|diagnose-implicit-tile-var|"
    "tile-only|numba-debug|uumn"
)
_FOR_NVVM = r"-(?:(?:opt|ftz|fma|prec-sqrt|prec-div)=\d|g|generate-line-info)"
_FOR_PTXAS = (
    r"(?:-v|--verbose|-O\d|-w|-Werror|--?warn[\w-]+|-d[ls]cm=\w+|-f[ls]cm=\w+|--disable-[\w-]+|"
    r"--?(?:opt-level|maxrregcount|maxntid|minnctapersm|register-usage-level|fmad|"
    r"allow-expensive-optimizations|(?:def|force)-(?:load|store)-cache)[= ]\w+)"
)
# A precompiled header only saves time, so these are left out, and the result is the same.
_PCH = rb"--?(?:pch|pch-dir=.*|(?:pch-verbose|pch-messages|instantiate-\w+-in-pch)=(?:true|false))"
# Jitify finds each header by a compile that fails so. That is a result like any other, since the
# lookups that found nothing are in its manifest.
_MISSING_HEADER = re.compile(
    rb'catastrophic error: (?:cannot|could not) open source file "[^"\n]*"'
    rb"(?: \(no directories in search list\))?\n"
)
_BUNDLED = b"--use-bundled-headers="


class Cuda(rtc.RuntimeCompiler):
    name = "cuda"
    platform = "NVRTC"
    vendor = "NVIDIA Corporation"
    reads_bom = False
    normalises_paths = True
    types_hold_paths = False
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
        rf"(?s)-[DU].*|--?(?:{_WITH_VALUE}|{_WITHOUT_VALUE})(?:=[\w+,.-]+)?|--pre-include=.+"
        rf"|--?frandom-seed=\S+|-Xnvvm(?:={_FOR_NVVM})?|{_FOR_NVVM}"
        rf"|(?:-Xptxas|--ptxas-options)(?:=(?:{_FOR_PTXAS}[, ]*)+)?|(?:{_FOR_PTXAS}[, ]*)+"
    ).encode()
    takes_value = (
        rf"--?(?:{_WITH_VALUE}|pre-include|include|pch-\w+|instantiate-templates-in-pch)".encode()
    )
    header_options = (b"--pre-include=",)
    debug = (b"-G", b"--device-debug", b"-lineinfo", b"--generate-line-info")
    loading_variables = (b"LD_LIBRARY_PATH", b"CUDA_HOME", b"CUDA_PATH")
    toolkit_variables = (b"CUDA_HOME", b"CUDA_PATH")
    opaque_options = (b"-dlto", b"--dlink-time-opt", b"-optix-ir", b"--optix-ir")
    selecting_variables = (b"CUDA_VISIBLE_DEVICES", b"CUDA_DEVICE_ORDER")
    side_effect_variables = (b"DUMP_KNOBS_TO_FILE", b"EDG_")
    variables = (
        *loading_variables,
        *selecting_variables,
        *side_effect_variables,
        b"NVRTC",
        b"__NVRTC_",
        *NVVM_VARIABLES,
    )
    library_name = rb"libnvrtc[\w.-]*\.so[\d.]*"

    def __init__(self) -> None:
        self._toolkit_folders: tuple[Path, ...] = ()
        self._unpacked: dict[str, float] = {}  # the time of each folder that holds those headers

    def parse(self, given: bytes | Sequence[bytes]) -> Options:
        options = super().parse(given)  # NVRTC also takes -I=folder
        return options._replace(folders=tuple(each.removeprefix(b"=") for each in options.folders))

    def spelled(self, name: bytes, value: bytes | None) -> list[bytes]:
        name = b"--pre-include" if name == b"-include" else name
        word = name if value is None else name + b"=" + value
        return [] if re.fullmatch(_PCH, word) else [word]

    def verbatim_words(self, given: Sequence[bytes], environment: Environment) -> Sequence[bytes]:
        """Once the bundled headers are unpacked, their option only adds two folders."""
        words: list[bytes] = []
        for word in given:
            if word.startswith(_BUNDLED):
                folder = b"-I" + word.removeprefix(_BUNDLED)
                words += folder, folder + b"/cccl"
            elif not re.fullmatch(_PCH, word):
                words.append(word)
        return words

    def prerequisites(self, given: Sequence[bytes], device: Device) -> dict[bytes, bytes]:
        version = "cuda_major={}\ncuda_minor={}\n".format(*device.version.split("."))
        values = [word.partition(b"=")[::2] for word in given]
        folders = {value: b"" for name, value in values if name.lstrip(b"-") == b"pch-dir"}
        unpacked = (value for name, value in values if name + b"=" == _BUNDLED)
        return folders | {each + b"/.nvrtc_headers_version": version.encode() for each in unpacked}

    def find_library(self) -> LoadedFile | None:
        return rtc.loaded_library("nvrtcVersion", installation.NAMES) or installation.library()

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

    def own_folders(self) -> list[bytes]:
        return list(map(bytes, self._installed_headers()))

    def _installed_headers(self) -> tuple[Path, ...]:
        library = self._library()
        needs_none = self.serves_verbatim() or library.has_bundled_headers()
        return () if needs_none else installation.headers(library.path)

    def missing_own_header(self, log: str) -> bool:
        return "open source file" in log

    def prepare(self, scratch: Path, library: bytes) -> None:
        super().prepare(scratch, library)
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # newer versions of NVRTC keep a cache there too
        if self.serves_verbatim():  # For that cache they start the driver, which takes GPU memory.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""

    @functools.cache  # noqa: B019 (there is one instance)
    def architectures(self) -> list[Device]:
        from compiled.base import libraries

        library = self._library()
        with library.program(b"") as program:
            program.compile([])  # This loads the built-in functions.
        folders = self._installed_headers()
        files = [*libraries.mapped(rb"libnvrtc")[::-1], *map(os.fsencode, folders)]
        headers = rtc.tree_digest(folders)
        # `files` are resolved, so the links that led to them are watched, which can be switched.
        links = installation.toolkit_folders() if folders else []
        watched = (library.path, *map(os.fsencode, installation.runtime_parts(folders) + links))
        described = (
            self.describe(f"sm_{n}", library.version, files, headers)
            for n in library.architectures()
        )
        return [msgspec.structs.replace(each, watched=watched) for each in described]

    def devices(self) -> list[Device]:
        from compiled.compilers.cuda import gpus

        has_gpus = self.has_hardware() and not self.serves_verbatim()
        return [
            msgspec.structs.replace(
                self.architectures()[0],
                name=gpu.name,
                architecture=gpu.architecture,
                index=index,
                slot=gpu.slot,
            )
            for index, gpu in enumerate(gpus.present() if has_gpus else ())
        ]

    def compile(
        self,
        job: Job,
        device: Device,
        *,
        export: bool = True,
        may_load: bool = True,
        observing: Observing = nullcontext,
    ) -> Product:
        if job.verbatim:
            return self._compile_verbatim(job, device, observing)
        form, _, number = device.architecture.partition("_")
        options = [f"-arch={'sm' if form == 'sm' else 'compute'}_{number}".encode()]
        options += (b"-I" + folder for folder in job.folders)
        needs_toolkit = job.observed or not (job.without_toolkit or scan(job.source).self_contained)
        needs_toolkit = needs_toolkit or self.parse(job.flags).reads_headers
        toolkit = self._toolkit() if needs_toolkit else ()
        options += (b"-I" + os.fsencode(folder) for folder in toolkit)
        if form == "lto" and b"-dlto" not in job.flags:
            options.append(b"-dlto")
        options += job.flags
        with self._library().program(job.source.removeprefix(BOM), job.names) as program:
            with observing():
                status = program.compile(options)
            log = program.output("ProgramLog").rstrip(b"\0")
            for folder in toolkit:
                log = log.replace(os.fsencode(folder), b"<toolkit>")
            self._check(status, log)
            if not (binary := program.output(_output_kind(form, options))):
                raise self.rejected(log + b"\nthese options leave no binary", options=True)
            lowered = {each.decode(): program.lowered_name(each) for each in job.names}
            return Product(binary, log, _kernels(program.output("PTX")), lowered)

    def _compile_verbatim(self, job: Job, device: Device, observing: Observing) -> Product:
        from compiled.compilers.cuda.nvrtc import KNOWN_OUTPUTS

        assert job.observed
        library = self._library()
        with library.program(job.source, job.names, job.observed.name, job.embedded) as program:
            with observing():
                status = program.compile(
                    verbatim.filled(job.flags, job.folders, device.architecture)
                )
            log = program.output("ProgramLog")
            outputs = program.outputs(self._output_kinds())
            if status.endswith("COMPILATION") and _MISSING_HEADER.search(log):
                sizes = {kind: len(content) for kind, content in outputs.items()}
                return Product(b"".join(outputs.values()), log, failed_outputs=sizes)
            self._check(status, log.rstrip(b"\0"))
            lowered = {each.decode(): program.lowered_name(each) for each in job.names}
        if new := [kind for kind in outputs if outputs[kind] and kind not in KNOWN_OUTPUTS]:
            raise UnservableError(f"this NVRTC makes {new[0]}, which is new", reason="new-output")
        return verbatim.product(outputs, log, _kernels(outputs.get("PTX", b"")), lowered)

    @functools.cache  # noqa: B019
    def _output_kinds(self) -> list[str]:
        return self._library().output_kinds()

    def _check(self, status: str, log: bytes) -> None:
        if lacking := re.search(rb'(?m)^<toolkit>.*open source file "(.*)"', log):
            name = lacking[1].decode(errors="replace")
            if name.startswith(("crt/", "nv/", "cuda/")):
                text = f"the CUDA toolkit's {name} is not installed; {installation.CURE}"
                raise CompileError(text, log=log.decode(errors="replace"), reason="source")
            if self.scratch:
                text = f"the toolkit needs the caller's header {name}"
                raise UnservableError(text, reason="system-header")
        if status.endswith(("COMPILATION", "INVALID_OPTION", "EXPRESSION_NOT_VALID")):
            raise self.rejected(log, options=status.endswith("OPTION"))
        if status:
            text = f"NVRTC failed with {status}: {log.decode(errors='replace')}"
            raise UnservableError(text, reason="driver-error")

    @functools.cache  # noqa: B019
    def _library(self) -> Library:
        from compiled.compilers.cuda.nvrtc import Library

        found = self.find_library()
        path, *others = os.environb.get(self.libraries_variable, b"").split(b":")
        if not (path := path or (found.path if found else b"")):
            text = f"CUDA builds need NVRTC 12 or 13, which was not found; {installation.CURE}"
            raise UnservableError(text, reason="no-compiler")
        return Library(path, others)

    def _toolkit(self) -> tuple[Path, ...]:
        """Returns the folders of the toolkit's headers.

        A cleaner of old files may have removed some that were unpacked, which their folder shows.
        """
        if self.serves_verbatim():
            return ()
        import shutil

        if not self._unpacked or self._folder_times(self._unpacked) != self._unpacked:
            own = (self.scratch or _own_scratch()) / "toolkit"
            shutil.rmtree(own, ignore_errors=True)
            self._toolkit_folders = self._unpack(own)
            self._unpacked = self._folder_times([str(own), *(each[0] for each in os.walk(own))])
        return self._toolkit_folders

    def _folder_times(self, folders: Iterable[str]) -> dict[str, float]:
        return {each: os.path.getmtime(each) if os.path.isdir(each) else 0 for each in folders}

    def _unpack(self, folder: Path) -> tuple[Path, ...]:
        library = self._library()
        if library.has_bundled_headers():
            library.install_headers(folder)
            return folder, folder / "cccl"
        installed = installation.headers(library.path)
        for part in installation.runtime_parts(installed):
            folder.mkdir(exist_ok=True)
            (folder / part.name).symlink_to(part)
        return (*installed, folder) if folder.exists() else installed


def _kernels(ptx: bytes) -> tuple[KernelInfo, ...]:
    names = re.findall(rb"\n(?:\.\w+ )*\.entry ([\w$]+)", ptx)
    return tuple(KernelInfo(each.decode()) for each in names)


def _output_kind(form: str, options: Sequence[bytes]) -> str:
    if not {b"-optix-ir", b"--optix-ir"}.isdisjoint(options):
        return "OptiXIR"
    if not {b"-dlto", b"--dlink-time-opt"}.isdisjoint(options):
        return "LTOIR"
    return "PTX" if form == "compute" else "CUBIN"


def _own_scratch() -> Path:
    import atexit
    import tempfile

    folder = tempfile.TemporaryDirectory(prefix="compiled-")
    atexit.register(folder.cleanup)
    return Path(folder.name)


BACKEND = Cuda()
