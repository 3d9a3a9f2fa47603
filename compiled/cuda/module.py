"""Loads a CUDA artifact, and launches its kernels."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from compiled.errors import CompiledError, RequestError, unknown

if TYPE_CHECKING:
    from compiled.client.artifact import Artifact

Sizes = int | Sequence[int]
_FLOATS = {2: "e", 4: "f", 8: "d"}


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise RequestError("this needs: pip install 'compiled-daemon[cuda]'") from None
    return driver


def _call(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(_driver(), name)(*arguments)
    except RuntimeError:
        raise RequestError(f"{name} needs an NVIDIA driver for CUDA 12.4 or later") from None
    if status:
        cures = {"NO_BINARY_FOR_GPU": "; build for this GPU's architecture"}
        cures["UNSUPPORTED_PTX_VERSION"] = "; build a cubin, or update the driver"
        cure = cures.get(status.name.removeprefix("CUDA_ERROR_"), "")
        raise CompiledError(f"{name} failed with {status.name}{cure}", reason="driver-error")
    return results[0] if results else None


def _make_current(device: int) -> None:
    """The thread's context, or else the primary one, which CuPy and PyTorch use too."""
    if not int(_call("cuCtxGetCurrent")):
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device)))


def load_cuda(artifact: Artifact, device: int = 0) -> CudaModule:
    """The kernels of a cubin or PTX, by name or name expression. They run in the context that is
    current at their launch; a thread that has none gets the primary context of `device`."""
    if artifact.backend != "cuda":
        raise RequestError(f"this artifact is from the {artifact.backend} back end, not from cuda")
    if not artifact.binary.startswith(b"\x7fELF") and b"\n.version " not in artifact.binary:
        raise RequestError("LTO IR must be linked with nvJitLink first; build for sm_* to load it")
    return CudaModule(artifact, device)


class CudaModule:
    """A loaded cubin or PTX, with its kernels by name.

    It stays loaded until `close`, since its kernels may run after the last reference is gone.
    """

    def __init__(self, artifact: Artifact, device: int) -> None:
        _call("cuInit", 0)
        _make_current(device)
        self.artifact = artifact
        self.handle = _call("cuLibraryLoadData", artifact.binary, [], [], 0, [], [], 0)
        self._device = device
        self._kernels: dict[str, CudaKernel] = {}

    def __getitem__(self, name: str) -> CudaKernel:
        if name not in self._kernels:
            symbols = {each.name: each.name for each in self.artifact.kernels}
            symbols |= self.artifact.lowered_names
            if name not in symbols:
                raise RequestError(unknown("kernel", name, symbols))
            _make_current(self._device)
            handle = _call("cuLibraryGetKernel", self.handle, symbols[name].encode())
            self._kernels[name] = CudaKernel(name, handle, self._device)
        return self._kernels[name]

    def close(self) -> None:
        for kernel in self._kernels.values():
            kernel.invalidate()
        if self.handle:
            _call("cuLibraryUnload", self.handle)
        self.handle = None


class CudaKernel:
    def __init__(self, name: str, handle: Any, device: int) -> None:
        self.name = name
        self.handle = handle
        self._device = device
        _call("cuKernelGetFunction", handle)  # it fails here if the binary is for another GPU
        asked = (_driver().cuKernelGetParamInfo(handle, n) for n in itertools.count())
        self._sizes = [size for _, _, size in itertools.takewhile(lambda a: not a[0], asked)]

    def invalidate(self) -> None:
        """Its module is being unloaded, so a launch is an error from now on."""
        self.handle = None

    def launch(
        self, grid: Sizes, block: Sizes, *arguments: object, stream: Any = None, shared: int = 0
    ) -> None:
        """`grid` counts blocks, and `shared` bytes of dynamic shared memory.

        Arguments are device arrays, NumPy scalars, bytes, or Python numbers, which take the size of
        their parameter. A stream is CuPy's, PyTorch's, or a handle.
        """
        if self.handle is None:
            raise RequestError(f"the module of {self.name} is closed")
        if len(arguments) != len(self._sizes):
            raise RequestError(
                f"{self.name} takes {len(self._sizes)} arguments, not {len(arguments)}"
            )
        packed = [
            ctypes.create_string_buffer(self._packed(number, each))
            for number, each in enumerate(arguments)
        ]
        pointers = (ctypes.c_void_p * len(packed))(*map(ctypes.addressof, packed))
        handle = int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)) or 0)
        _make_current(self._device)
        _call(
            "cuLaunchKernel",
            *(int(self.handle), *_three(grid), *_three(block), shared, handle),
            *(ctypes.addressof(pointers) if packed else 0, 0),
        )

    def __call__(
        self, stream: Any, global_size: Sizes, local_size: Sizes | None, *args: object, **more: int
    ) -> None:
        """As a kernel cache calls: `global_size` counts threads, as in OpenCL."""
        pairs = list(zip(_three(global_size), _three(local_size or 0), strict=True))
        if any(not local or total % local for total, local in pairs):
            raise RequestError(f"the block {local_size} must divide the size {global_size}")
        grid = [total // local for total, local in pairs]
        self.launch(grid, [local for _, local in pairs], *args, stream=stream, **more)

    def _packed(self, number: int, value: Any) -> bytes:
        size = self._sizes[number]
        data = pack(value, size)
        if data is None or len(data) != size:
            raise RequestError(
                f"argument {number + 1} of {self.name} takes {size} bytes of a device array or a "
                f"scalar, which this {type(value).__name__} does not give"
            )
        return data


def pack(value: Any, size: int) -> bytes | None:
    if getattr(value, "is_cuda", False):  # PyTorch, also with gradients or bfloat16
        return struct.pack("P", value.data_ptr())
    if hasattr(value, "__cuda_array_interface__"):
        return struct.pack("P", value.__cuda_array_interface__["data"][0])
    if hasattr(value, "tobytes"):
        return None if getattr(value, "ndim", 0) else bytes(value.tobytes())
    if isinstance(value, float):
        return struct.pack(_FLOATS[size], value) if size in _FLOATS else None
    if isinstance(value, int) and -(1 << 8 * size - 1) <= value < 1 << 8 * size:
        return value.to_bytes(size, "little", signed=value < 0)
    return value if isinstance(value, bytes) else None


def _three(sizes: Sizes) -> tuple[int, ...]:
    listed = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not 1 <= len(listed) <= 3:
        raise RequestError(f"a size has 1 to 3 numbers, unlike {sizes}")
    return (*map(int, listed), 1, 1)[:3]
