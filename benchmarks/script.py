"""The Python processes that benchmarks start. They talk as probe.c does."""

import json
import sys
import time
import warnings
from pathlib import Path


def measured(work):
    print("ready", flush=True)
    sys.stdin.read()
    started, cpu = time.perf_counter(), time.process_time()
    kept = work()
    print(time.perf_counter() - started, time.process_time() - cpu)
    return kept


def about():
    import pyopencl as cl

    from compiled.compilers.opencl import clblast

    device = cl.get_platforms()[0].get_devices()[0]
    programs = clblast.learn(device.int_ptr, None)
    gemm = next(p for p in programs if (p.routine, p.precision) == ("clblast/GEMM", "single"))
    name = f"{device.name}, {device.platform.name} {device.driver_version}"
    print(
        json.dumps(
            {"device": name, "source": gemm.source.decode(), "options": gemm.options.decode()}
        )
    )


def build(way, file, options, first):
    """Unless it is the process's `first` build, another has loaded all modules."""
    import pyopencl as cl

    import compiled

    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])

    def own_cache(source):
        # On these drivers, PyOpenCL leaves caching to the driver unless it is called like this.
        from pyopencl.cache import create_built_program_from_source_cached as cached

        return cached(context, source, options.encode(), include_path=[])

    ways = {
        "compiled": lambda source: compiled.get_or_build(context, source, options),
        "driver": lambda source: cl.Program(context, source).build(options),
        "pyopencl": own_cache,
    }
    source = Path(file).read_text()
    if first != "first":
        ways[way]("kernel void other() {}")
    measured(lambda: ways[way](source))


def first_result():
    """As the demo does it."""
    import pyopencl as cl

    import compiled
    from compiled.catalogue import PROBLEMS

    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    problem = PROBLEMS["gemm"](cl.CommandQueue(context), "single")

    def work():
        program = compiled.get_routine(context, "gemm", "single")
        cl.wait_for_events(problem.bind(program, program.parameters)())
        return program

    program = measured(work)
    assert problem.check(program, program.parameters)


def nvrtc_in_turn(config):
    from cuda.bindings import nvrtc

    from compiled.config import load

    def work():
        (routine,) = load(config).routines
        source = Path(routine.sources[0].decode()).read_bytes()
        for arch in routine.architectures:
            for variant in routine.variants:
                _, program = nvrtc.nvrtcCreateProgram(source, b"gemm.cu", 0, [], [])
                for name in routine.names:
                    nvrtc.nvrtcAddNameExpression(program, name)
                options = [f"-arch={arch}".encode(), *variant]
                assert not nvrtc.nvrtcCompileProgram(program, len(options), options)[0]
                nvrtc.nvrtcDestroyProgram(program)

    measured(work)


def echo(path, size):
    import asyncio

    async def serve(reader, writer):
        while data := await reader.read(1 << 20):
            writer.write(data)

    async def run():
        await asyncio.start_unix_server(serve, path, limit=int(size))
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(run())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]](*sys.argv[2:])
