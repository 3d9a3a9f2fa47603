"""The Python clients."""

import asyncio
import inspect
import pydoc
import re
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyopencl as cl
import pytest

import compiled
from tests.support import kernel, result_of, result_of_binary, write


def test_import_loads_no_driver(daemon):
    code = "import sys, compiled; compiled.Client().compile('')\n"
    code += "print({'numpy', 'pyopencl'} & set(sys.modules))"
    assert daemon.run([sys.executable, "-c", code]).stdout.strip() == "set()"


def test_same_program_comes_back_without_asking(daemon, context):
    program = compiled.get_or_build(context, kernel("N"), options="-DN=4")
    assert isinstance(program, cl.Program)
    assert compiled.get_or_build(context, kernel("N"), options=["-DN=4"]) is program
    assert (result_of(program), daemon.counted("requests")) == (4, 1)


def test_hit_has_the_metadata_of_a_direct_build(daemon, context):
    source = """#warning mind-this
    kernel __attribute__((reqd_work_group_size(4, 2, 1)))
    void k(global const float *restrict x, local int *y, uint n) {}"""

    def facts(program):
        (device,), k = context.devices, program.k
        names = "NAME", "TYPE_NAME", "ADDRESS_QUALIFIER", "TYPE_QUALIFIER"
        return (
            [k.get_arg_info(n, getattr(cl.kernel_arg_info, a)) for n in range(3) for a in names],
            k.get_work_group_info(cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE, device),
            k.attributes,
            program.kernel_names,
            program.get_info(cl.program_info.SOURCE),
            re.sub(r"\S+:1:", "", program.get_build_info(device, cl.program_build_info.LOG)),
        )

    daemon.client.compile(source, "-cl-kernel-arg-info")
    with pytest.warns(cl.CompilerWarning):
        hit = compiled.get_or_build(context, source, "-cl-kernel-arg-info")
    with pytest.warns(cl.CompilerWarning):
        direct = cl.Program(context, source).build("-cl-kernel-arg-info", cache_dir=False)
    assert (hit.origin, facts(hit)) == ("memory", facts(direct))


def test_batch_keeps_its_order(daemon, context):
    programs = compiled.get_or_build_many(context, [kernel(1), (kernel("N"), "-DN=2"), kernel(1)])
    assert [result_of(each) for each in programs] == [1, 2, 1]
    assert daemon.counted("compiles") == 2


def test_empty_source_and_bad_arguments(daemon, context):
    assert compiled.get_or_build(context, "").num_kernels == 0
    with pytest.raises(compiled.RequestError, match="str or bytes"):
        compiled.get_or_build(context, None)
    with pytest.raises(compiled.RequestError, match="cannot split"):
        compiled.get_or_build(context, kernel(1), '-DA="')
    with pytest.raises(compiled.CompileError, match="-cl-no-such"):
        compiled.get_or_build(context, kernel(1), "-cl-no-such")


def test_program_cache(daemon, context):
    cache = compiled.ProgramCache(context, capacity=2)
    assert (cache.get("a"), cache.size, cache.capacity) == (None, 0, 2)
    a = cache.get_or_build("a", kernel("N"), "-DN=1")
    assert cache.get("a", "-DN=1") is a is cache.get_or_build("a", kernel("N"), "-DN=1")
    assert cache.get("a", "-DN=2") is None
    assert result_of(cache.get_or_build("a", kernel("N + 1"), "-DN=1")) == 2
    cache.insert("b", a)
    cache.get("a", "-DN=1")
    cache.insert("c", a)
    assert (cache.get("b"), cache.get("c"), cache.size) == (None, a, 2)
    cache.clear()
    assert cache.size == 0
    assert daemon.client.has(context=cache.name, routine="a")
    cache.close()
    assert not daemon.client.has(context=cache.name)


def test_global_cache_is_per_context(context):
    cache = compiled.ProgramCache.for_context(context)
    assert compiled.ProgramCache.for_context(cl.CommandQueue(context).context) is cache
    assert compiled.ProgramCache.for_context(cl.Context(context.devices)) is not cache


def test_both_clients_have_the_same_methods():
    def methods(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert methods(compiled.AsyncClient) == methods(compiled.Client)
    for name in methods(compiled.Client):
        assert inspect.iscoroutinefunction(getattr(compiled.AsyncClient, name)), name


async def test_async_client(daemon, context):
    write("v.h", "#define V 10")
    async with compiled.AsyncClient() as client:
        sources = [kernel(f"V + {n % 2}", '#include "v.h"') for n in range(6)]
        artifacts = await asyncio.gather(*map(client.compile, sources))
        assert [result_of_binary(context, each) for each in artifacts] == [10, 11] * 3
        assert result_of(await client.get_or_build(context, sources[1])) == 11
        with pytest.raises(compiled.CompileError, match="oops"):
            await client.compile("#error oops")
    assert daemon.counted("compiles") == 2


def test_replies_never_cross_between_threads(daemon):
    digests = [daemon.client.compile(kernel(n), export=False).digest for n in range(3)]
    with ThreadPoolExecutor(8) as threads:
        got = threads.map(lambda n: daemon.client.compile(kernel(n % 3)).digest, range(600))
        assert list(got) == digests * 200


def test_replies_never_cross_between_forks(daemon):
    code = """
        import os
        client = compiled.Client(fallback=False)
        digests = [client.compile(kernel(n), export=False).digest for n in range(3)]
        me, children = 0, []
        for n in 1, 2:
            if not (pid := os.fork()):
                me = n
                break
            children.append(pid)
        right = all(client.compile(kernel(me)).digest == digests[me] for _ in range(200))
        if me:
            os._exit(not right)
        print(right, [os.waitpid(pid, 0)[1] for pid in children])
    """
    assert daemon.python(code) == "True [0, 0]"


def test_builds_locally_without_a_daemon(context):
    program = compiled.get_or_build(
        context, kernel("V", "#include <v.h>"), headers={"v.h": "#define V 3"}
    )
    assert (result_of(program), program.passed_through) == (3, "no-daemon")
    with compiled.Client() as client:
        assert result_of_binary(context, client.compile(kernel(4))) == 4
        assert client.get_routine(context, "axpy").kernel_names == "axpy"
        with warnings.catch_warnings(), pytest.raises(compiled.CompileError, match="oops"):
            client.get_or_build(context, "#error oops")
        with pytest.raises(compiled.UnavailableError, match="compiled serve"):
            client.stats()


def test_disabled_leaves_the_daemon_alone(daemon, context, monkeypatch):
    monkeypatch.setenv("COMPILED_DISABLE", "1")
    assert result_of(compiled.get_or_build(context, kernel(2))) == 2
    assert daemon.counted("requests") == 0


def test_builds_locally_when_the_daemon_is_frozen(new_daemon, context):
    daemon = new_daemon()
    daemon.process.send_signal(signal.SIGSTOP)
    with compiled.Client(daemon.socket) as client:
        assert result_of(client.get_or_build(context, kernel(5))) == 5


@pytest.mark.parametrize("name", compiled.__all__)
def test_help_shows_what_a_user_calls(name):
    value = getattr(compiled, name)
    assert not re.search(r"policy|Steps", pydoc.render_doc(value))
    classes = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("compiled.")]
    members = [(n, each) for c in classes for n, each in vars(c).items() if not n.startswith("_")]
    for its_name, each in (name, value), *members:
        if callable(each) or isinstance(each, property):
            assert inspect.getdoc(each), its_name


def test_signatures_are_those_of_the_calls():
    assert list(inspect.signature(compiled.get_or_build).parameters)[:2] == ["context", "source"]
    assert list(inspect.signature(compiled.Client().remove).parameters) == ["digest"]
    assert inspect.signature(compiled.AsyncClient.compile).return_annotation == "Artifact"
    assert compiled.Client.compile.__qualname__ == "Client.compile"
