"""jax_cases CASE...: prints a line for each case, with its results and how often XLA compiled.

A case is the name of a function here, and may have a number after a colon.
"""

import ctypes
import json
import os
import re
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import lib, xla_bridge
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ROW = np.linspace(0.1, 0.9, 8, dtype=np.float32)
compiles = []


def counted(client, *arguments, real=lib.xla_client.Client.compile_and_load, **named):
    """Stands in for XLA's own entry, below both JAX's cache and ours."""
    compiles.append(client)
    if path := os.environ.get("STALL"):
        Path(path).write_text(str(os.getpid()))
        time.sleep(200)
    return real(client, *arguments, **named)


def constant(number=2):
    return jax.jit(lambda x: x * number)(ROW)


def array(number):
    table = np.ones(4096, np.float32)
    table[2000] = number
    return jax.jit(lambda x: (x[0] * table).sum())(ROW)


def shape(number):
    return jax.jit(jnp.cumsum)(ROW[:number])


def precision(number):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", number == 64)
    result = np.asarray(jax.jit(lambda x: x / 3)(ROW.astype(np.float64)))
    jax.config.update("jax_enable_x64", before)
    return result


def operator(number):
    return jax.jit(lambda x: (jnp.sin, jnp.cos)[number](x))(ROW)


def backward(number):
    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), lambda _, given: (given * number,))
    return jax.jit(jax.grad(lambda x: same(x).sum()))(ROW)


def fusions(**options):
    """Without XLA's pass, no instruction is named as a fusion of these two."""
    compiled = jax.jit(lambda x: jnp.exp(x * x)).lower(ROW).compile(options)
    return "multiply_exponential_fusion" in compiled.as_text()


def option(number):
    return fusions(xla_disable_hlo_passes=("none", "fusion")[number])


def scope(number):
    def scoped(x):
        with jax.named_scope(f"scope{number}"):
            return x + 1

    return re.findall(r"scope\d", jax.jit(scoped).lower(ROW).compile().as_text())[:1]


def device(number):
    result = jax.jit(jnp.negative)(jax.device_put(ROW, jax.devices()[number]))
    return [*np.asarray(result), result.device.id]


def sharded(number=0):
    mesh = Mesh(np.array(jax.devices()[:: -1 if number else 1]), "rows")
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    given = jax.make_array_from_callback(ROW.shape, sharding, ROW.__getitem__)
    total, parts = jax.jit(lambda x: (x.sum(), x + x.max()))(given)
    shards = sorted(parts.addressable_shards, key=lambda each: each.device.id)
    return [total, *(np.asarray(each.data)[0] for each in shards)]


def model():
    """A loop, random numbers, LAPACK, a transform, a sort and a donated buffer."""

    def step(x):
        noise = jax.random.normal(jax.random.key(1), (8, 8))
        x, _ = jax.lax.scan(lambda x, row: (jnp.tanh(x + row), None), x, noise)
        return jnp.sort(jnp.fft.fft(jnp.linalg.solve(noise, x)).real)

    given = jax.device_put(ROW.copy())
    compiled = jax.jit(step, donate_argnums=0).lower(given).compile()
    sizes = compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes
    return [*np.asarray(compiled(given)), given.is_deleted(), *sizes]


def saved():
    """An executable that the application saves and loads by itself."""
    from jax.experimental import serialize_executable as saving

    parts = saving.serialize(jax.jit(lambda x: jnp.tanh(x) + x).lower(ROW).compile())
    return saving.deserialize_and_load(*parts, execution_devices=jax.devices()[:1])(ROW)


def eager():
    return (jnp.arange(5.0) ** 2).mean()


def callback(number):
    seen = []

    def calling(x):
        jax.debug.callback(lambda x: seen.append(np.asarray(x)[0] + number), x)
        return jax.pure_callback(lambda x: np.asarray(x) * number, x, x)

    result = jax.jit(calling)(ROW)
    jax.effects_barrier()
    return [*np.asarray(result), *seen]


def inspected():
    seen = []
    given = jax.device_put(ROW, NamedSharding(Mesh(jax.devices(), "rows"), PartitionSpec("rows")))
    jax.jit(lambda x: jax.debug.inspect_array_sharding(x, callback=seen.append) or x + 1)(given)
    return len(seen)


def foreign_call():
    """One of JAX's handlers, under a name that the application gives it."""
    lib.lapack.prepare_lapack_call("getrf_ffi", np.dtype(np.float32))
    handlers = {name: handler for name, handler, _ in lib.lapack.registrations()["cpu"]}
    jax.ffi.register_ffi_target("own_lu", handlers["lapack_sgetrf_ffi"])
    kinds = ((2, 2), np.float32), ((2,), np.int32), ((), np.int32)
    call = jax.ffi.ffi_call("own_lu", [jax.ShapeDtypeStruct(*each) for each in kinds])
    return jax.jit(call)(ROW[:4].reshape(2, 2))[0]


def foreign_pass():
    from jax.extend import xla

    seen = []
    xla.register_hlo_module_transformation(seen.append, name="own", platforms="cpu")
    constant()
    return len(seen)


def profiled():
    jax.config.update("jax_compilation_cache_expect_pgle", True)
    result = constant()
    jax.config.update("jax_compilation_cache_expect_pgle", False)
    return result


def failing():
    try:
        jax.jit(jax.ffi.ffi_call("absent", jax.ShapeDtypeStruct((), np.int32)))()
    except jax.errors.JaxRuntimeError as error:
        return str(error).partition(":")[0]


def named_file(number):
    Path("denied").write_text(f"# {number}")
    return fusions(xla_gpu_algorithm_denylist_path="denied")


def named_folder():
    return fusions(xla_gpu_experimental_matmul_perf_table_path=".")


def dump():
    fusions(xla_dump_to=f"dump{os.getpid()}")
    return bool(os.listdir(f"dump{os.getpid()}"))


def variable(number):
    os.environ.update(NVIDIA_TF32_OVERRIDE=str(number), TRITON_SERVICE_HOST=str(os.getpid()))
    result = constant()
    del os.environ["NVIDIA_TF32_OVERRIDE"]
    return result


def spoil():
    """From here on, what this process stores is cut short, as XLA sees it."""
    host = sys.modules["_compiled_adapters.host"]
    get_or_make = host.Compiler.get_or_make

    def spoiling(self, key, make, *labels, **named):
        return get_or_make(self, key, lambda: make()[:-99], *labels, **named)

    host.Compiler.get_or_make = spoiling


def join(number):
    jax.distributed.initialize(os.environ["COORDINATOR"], 2, number)


def as_cuda():
    """The CPU's back end stands in for CUDA's, with the libraries in the working folder."""
    for path in Path().glob("site/**/*.so*"):
        ctypes.CDLL(path.absolute())
    lib.cuda_path = os.path.abspath("site/nvidia/cu13")
    lib.cuda_versions = ctypes.CDLL("site/jax_cuda13_plugin/_versions.so")
    lib.cuda_versions.__file__ = lib.cuda_versions._name
    backends = xla_bridge.backends()
    backends["cuda"] = backends.pop("cpu")


def changed(number):
    """As if a new process met other bytes at the end of one of the files in CHANGED."""
    with open(os.environ["CHANGED"].split()[number], "ab") as file:
        file.write(b"\0")
    sys.modules["_compiled_adapters.jax_compiler"].digest.cache_clear()
    return constant()


lib.xla_client.Client.compile_and_load = counted
for case in sys.argv[1:]:
    name, *numbers = case.split(":")
    compiles.clear()
    jax.clear_caches()
    result = globals()[name](*map(int, numbers))
    print("case", json.dumps([case, np.asarray(result).tolist(), len(compiles)]), flush=True)
