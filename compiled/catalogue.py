"""How to launch and check each routine of the shipped catalogue."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from compiled.protocol.records import Launch

Array = NDArray[Any]
Parameters = Mapping[str, int]

# By precision: the type that buffers hold, and the one that kernels compute in.
_TYPES = {
    "half": ("float16", "float32"),
    "single": ("float32", "float32"),
    "double": ("float64", "float64"),
    "complex-single": ("complex64", "complex64"),
    "complex-double": ("complex128", "complex128"),
}


class Problem(ABC):
    """Seeded random data for one routine, on the device of an in-order queue.

    `inputs` and `outputs` list the host arrays in argument order; one that is updated in place is
    in both. They keep their initial values. Methods take a value for every tuning parameter.
    """

    default_size: ClassVar[tuple[int, ...]]
    _factors = 0  # how many of alpha and beta the kernel takes
    _sums = True  # whether it sums along the last dimension of the size

    def __init__(
        self,
        queue: cl.CommandQueue,
        precision: str,
        size: tuple[int, ...] | None = None,
        seed: int = 0,
    ) -> None:
        if precision not in _TYPES:
            raise ValueError(f"unknown precision {precision!r}: use one of {', '.join(_TYPES)}")
        self.queue = queue
        self.precision = precision
        self.size = self.default_size if size is None else tuple(size)
        if len(self.size) != len(self.default_size) or not all(0 < n < 2**32 for n in self.size):
            raise ValueError(
                f"bad size {self.size} for {type(self).__name__.lower()}: "
                f"give positive 32-bit integers, such as {self.default_size}"
            )
        self._element, self._scalar = (np.dtype(name) for name in _TYPES[precision])
        self._generator = np.random.default_rng(seed)
        is_complex = self._scalar.kind == "c"
        self._alpha = self._scalar.type(0.75 + 0.25j if is_complex else 0.75)
        self._beta = self._scalar.type(-0.5 + 0.125j if is_complex else -0.5)

        self.inputs, output = self._arrays()
        self.outputs = [output]
        operands = [*(array for array in self.inputs if array is not output), output]
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self._buffers = [cl.Buffer(queue.context, flags, hostbuf=array) for array in operands]
        self._expected: Array | None = None

    @abstractmethod
    def launches(self, parameters: Parameters) -> list[Launch]:
        """The kernels to enqueue, in order."""

    def fits(self, parameters: Parameters) -> bool:
        """Whether the parameters suit the routine and the device's limits.

        A driver may still refuse a launch for what only the build shows, such as register use.
        """
        if any(value < 1 for value in parameters.values()) or not self._valid(parameters):
            return False
        device = self.queue.device
        local_bytes = self._local_scalars(parameters) * self._scalar.itemsize
        return local_bytes <= device.local_mem_size and all(
            math.prod(group) <= device.max_work_group_size
            and all(n <= device.max_work_item_sizes[i] for i, n in enumerate(group))
            for group in (launch.local_size or () for launch in self.launches(parameters))
        )

    def bind(self, program: cl.Program, parameters: Parameters) -> Callable[[], list[cl.Event]]:
        """Make the kernels, and return a function that enqueues them without waiting."""
        steps = [
            (cl.Kernel(program, launch.kernel), launch, arguments)
            for launch, arguments in zip(
                self.launches(parameters), self._arguments(parameters), strict=True
            )
        ]
        # A kernel does not keep its buffers alive, so `steps` holds on to the arguments.
        for kernel, _, arguments in steps:
            for index, argument in enumerate(arguments):
                kernel.set_arg(index, argument)

        return lambda: [
            cl.enqueue_nd_range_kernel(self.queue, kernel, launch.global_size, launch.local_size)
            for kernel, launch, _ in steps
        ]

    def check(self, program: cl.Program, parameters: Parameters) -> bool:
        """Reset the output, run once, and say whether the result agrees with NumPy."""
        output, buffer = self.outputs[0], self._buffers[-1]
        cl.enqueue_copy(self.queue, buffer, output)
        run = self.bind(program, parameters)
        cl.wait_for_events(run())
        actual = np.empty_like(output)
        cl.enqueue_copy(self.queue, actual, buffer)

        wide = np.result_type(self._element, np.float64)
        if self._expected is None:
            self._expected = self._reference(*(array.astype(wide) for array in self.inputs))
        # Storing rounds once and may flush a subnormal. Each term summed, of magnitude about 1,
        # adds rounding in the type that the kernel computes in.
        stored, computed = np.finfo(self._element), np.finfo(self._scalar)
        terms = self.size[-1] if self._sums else 1
        slack = float(stored.tiny) + 2 * float(computed.eps) * (terms + 2)
        return np.allclose(actual.astype(wide), self._expected, rtol=float(stored.eps), atol=slack)

    @abstractmethod
    def _arrays(self) -> tuple[list[Array], Array]:
        """Make the inputs and the output."""

    @abstractmethod
    def _reference(self, *inputs: Array) -> Array:
        """The right output for these inputs."""

    def _arguments(self, parameters: Parameters) -> list[list[Any]]:
        """The arguments of each launch."""
        factors = [self._alpha, self._beta][: self._factors]
        return [[*map(np.uint32, self.size), *factors, *self._buffers]]

    def _valid(self, parameters: Parameters) -> bool:
        return True

    def _local_scalars(self, parameters: Parameters) -> int:
        return 0

    def _random(self, *shape: int) -> Array:
        values: Array = self._generator.uniform(-1, 1, shape)
        if self._element.kind == "c":
            values = values + 1j * self._generator.uniform(-1, 1, shape)
        return values.astype(self._element)

    def _unwritten(self, *shape: int) -> Array:
        return np.full(shape, np.nan, self._element)


def _launch(kernel: str, groups: tuple[int, ...], local_size: tuple[int, ...]) -> Launch:
    global_size = tuple(count * n for count, n in zip(groups, local_size, strict=True))
    return Launch(kernel, global_size, local_size)


def _tiles(length: int, tile: int) -> int:
    return (length + tile - 1) // tile


class Axpy(Problem):
    """y = alpha x + y. The size is (n,)."""

    default_size = (1 << 21,)
    _factors = 1
    _sums = False

    def launches(self, parameters: Parameters) -> list[Launch]:
        group = parameters["GROUP_SIZE"]
        return [_launch("axpy", (_tiles(self.size[0], group * parameters["WORK"]),), (group,))]

    def _arrays(self) -> tuple[list[Array], Array]:
        x, y = self._random(*self.size), self._random(*self.size)
        return [x, y], y

    def _reference(self, *inputs: Array) -> Array:
        x, y = inputs
        return np.asarray(self._alpha * x + y)


class Dot(Problem):
    """The unconjugated product of two vectors. The size is (n,)."""

    default_size = (1 << 20,)

    def launches(self, parameters: Parameters) -> list[Launch]:
        group = (parameters["GROUP_SIZE"],)
        return [
            _launch("dot_partial", (self._groups(parameters),), group),
            _launch("dot_total", (1,), group),
        ]

    def _groups(self, parameters: Parameters) -> int:
        return _tiles(self.size[0], parameters["GROUP_SIZE"] * parameters["WORK"])

    def _arrays(self) -> tuple[list[Array], Array]:
        return [self._random(*self.size), self._random(*self.size)], self._unwritten(1)

    def _arguments(self, parameters: Parameters) -> list[list[Any]]:
        x, y, result = self._buffers
        count = self._groups(parameters)
        # Recycled device memory could still hold the right sums from an earlier run.
        unwritten = np.full(count, np.nan, self._scalar)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        partials = cl.Buffer(self.queue.context, flags, hostbuf=unwritten)
        return [[np.uint32(self.size[0]), x, y, partials], [np.uint32(count), partials, result]]

    def _reference(self, *inputs: Array) -> Array:
        x, y = inputs
        return np.array([x @ y])

    def _valid(self, parameters: Parameters) -> bool:
        return parameters["GROUP_SIZE"].bit_count() == 1

    def _local_scalars(self, parameters: Parameters) -> int:
        return parameters["GROUP_SIZE"]


class Gemv(Problem):
    """y = alpha A x + beta y. The size is (m, n), the shape of A."""

    default_size = (1024, 1024)
    _factors = 2

    def launches(self, parameters: Parameters) -> list[Launch]:
        rows = parameters["ROWS"]
        return [_launch("gemv", (1, _tiles(self.size[0], rows)), (parameters["LANES"], rows))]

    def _arrays(self) -> tuple[list[Array], Array]:
        m, n = self.size
        a, x, y = self._random(m, n), self._random(n), self._random(m)
        return [a, x, y], y

    def _reference(self, *inputs: Array) -> Array:
        a, x, y = inputs
        return np.asarray(self._alpha * (a @ x) + self._beta * y)

    def _valid(self, parameters: Parameters) -> bool:
        return parameters["LANES"].bit_count() == 1

    def _local_scalars(self, parameters: Parameters) -> int:
        return parameters["ROWS"] * parameters["LANES"]


class Transpose(Problem):
    """B = the transpose of A. The size is (m, n), the shape of A."""

    default_size = (1024, 1024)
    _sums = False

    def launches(self, parameters: Parameters) -> list[Launch]:
        (m, n), tile = self.size, parameters["TILE"]
        group = (tile, tile // parameters["WORK"])
        return [_launch("transpose", (_tiles(n, tile), _tiles(m, tile)), group)]

    def _arrays(self) -> tuple[list[Array], Array]:
        m, n = self.size
        return [self._random(m, n)], self._unwritten(n, m)

    def _reference(self, *inputs: Array) -> Array:
        return inputs[0].T

    def _valid(self, parameters: Parameters) -> bool:
        return parameters["TILE"] % parameters["WORK"] == 0

    def _local_scalars(self, parameters: Parameters) -> int:
        return parameters["TILE"] * (parameters["TILE"] + 1)


class Gemm(Problem):
    """C = alpha A B + beta C. The size is (m, n, k): A is m by k, and B is k by n."""

    default_size = (256, 256, 256)
    _factors = 2

    def launches(self, parameters: Parameters) -> list[Launch]:
        m, n, _ = self.size
        tile_m, tile_n = parameters["TILE_M"], parameters["TILE_N"]
        group = (tile_n // parameters["WORK_N"], tile_m // parameters["WORK_M"])
        return [_launch("gemm", (_tiles(n, tile_n), _tiles(m, tile_m)), group)]

    def _arrays(self) -> tuple[list[Array], Array]:
        m, n, k = self.size
        a, b, c = self._random(m, k), self._random(k, n), self._random(m, n)
        return [a, b, c], c

    def _reference(self, *inputs: Array) -> Array:
        a, b, c = inputs
        return np.asarray(self._alpha * (a @ b) + self._beta * c)

    def _valid(self, parameters: Parameters) -> bool:
        return all(parameters[f"TILE_{axis}"] % parameters[f"WORK_{axis}"] == 0 for axis in "MN")

    def _local_scalars(self, parameters: Parameters) -> int:
        tile_k = parameters["TILE_K"]
        return parameters["TILE_M"] * (tile_k + 1) + tile_k * parameters["TILE_N"]


PROBLEMS: dict[str, type[Problem]] = {
    "axpy": Axpy,
    "dot": Dot,
    "gemv": Gemv,
    "transpose": Transpose,
    "gemm": Gemm,
}
