"""Loading and launching CUDA binaries."""

import struct

import numpy as np

import compiled
from compiled.cuda import module as cuda_module
from tests.support import ROOT, require_of_kernel

EXAMPLE = ROOT / "configs/cuda.toml"


def test_arguments_are_packed_to_their_parameters_size():
    class Array:
        def __init__(self):
            self.__cuda_array_interface__ = {"data": (0x1000, False)}

    assert cuda_module.pack(Array(), 8) == struct.pack("P", 0x1000)
    assert cuda_module.pack(-2, 4) == struct.pack("i", -2)
    assert cuda_module.pack(0.5, 4) == cuda_module.pack(np.float32(0.5), 4) == struct.pack("f", 0.5)
    assert cuda_module.pack(1 << 32, 4) is cuda_module.pack(np.zeros(2, np.int32), 8) is None


def test_templated_kernel_runs_on_a_gpu(new_daemon):
    require_of_kernel(compiled.compilers.get("cuda").has_hardware(), "there is no NVIDIA GPU")
    daemon = new_daemon(COMPILED_CONFIG=EXAMPLE)
    for arch in "native", "compute_native":
        check_gemm(daemon.client.compile_routine("cuda-gemm", arch=arch))


def check_gemm(artifact, n=100):
    from cuda.bindings import driver

    module, cache = compiled.load_cuda(artifact), compiled.KernelCache()
    for name, dtype in ("gemm<float>", np.float32), ("gemm<double>", np.float64):
        a, b, c = np.random.default_rng(1).integers(9, size=(3, n, n)).astype(dtype)
        buffers = [int(driver.cuMemAlloc(a.nbytes)[1]) for _ in "abc"]
        for buffer, array in zip(buffers, (a, b, c), strict=True):
            driver.cuMemcpyHtoD(buffer, array, a.nbytes)
        cache.insert("gemm", name, module[name], (32, 32), (16, 16))
        cache.get("gemm", name)[0](None, n, *buffers)
        driver.cuMemcpyDtoH(c, buffers[2], a.nbytes)
        assert (c == a @ b).all()
    module.close()
