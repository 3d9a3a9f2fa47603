"""The shared tier: Redis and S3 on loopback, and a folder on the local disk."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.lab import Row, in_turns, timed
from tests.daemon.store.nodes import node_settings
from tests.servers import STORES
from tests.support import wait_until

NODES = 4


def _on(lab, name, store):
    def node(**changes):
        config, variables = node_settings(store, **changes)
        return lab.daemon(config, **variables)

    nodes = [node() for _ in range(NODES)]

    def prewarm(group):
        before = store.operations()
        with ThreadPoolExecutor(len(group)) as pool:
            list(pool.map(lambda node: node.client.prewarm_clblast(), group))
        return (store.operations() - before) / len(group)

    together = prewarm(nodes)
    assert sum(node.counted("compiles") for node in nodes) == len(store.keys("entry"))
    nodes[0].client.clear()
    work, against = f"{name}, a node that finds all of CLBlast", f"each of {NODES} that build it"
    yield Row(work, against, [prewarm(nodes[:1])], [together], "operations")

    first, sources = node(PYTHONPATH=None), [lab.gemm.read_text()]  # with no count of accesses

    def build(origin):
        if origin != "memory":
            first.client.clear()
        if origin == "compiled":
            sources.append(sources[-1] + " ")
        made = []
        seconds = timed(lambda: made.append(first.client.compile(sources[-1], export=False)))
        assert made[0].origin == origin
        wait_until(lambda: not store.keys("lease"))
        return seconds

    build("compiled")
    origins = "compiled", "remote", "memory"
    cold, remote, local = in_turns(3 * lab.repeats, *(lambda o=each: build(o) for each in origins))
    yield Row(f"{name}, remote hit, GEMM", "a cold build", remote, cold)
    yield Row(f"{name}, remote hit, GEMM", "a local hit", remote, local)
    for each in first, *nodes:
        each.stop()


def fleet(lab):
    for name, kind in STORES.items():
        try:
            store = kind(Path(tempfile.mkdtemp(dir=lab.folder)))
        except pytest.skip.Exception as lack:
            print(f"fleet on {name}: skipped, since {lack}")
            continue
        with contextlib.closing(store):
            yield from _on(lab, name, store)
