"""After some misses in a far store, a build begins while the store is still being asked."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.store.nodes import build
from tests.servers import Delayed, Redis
from tests.support import kernel, require_compiler, slow, wait_until, write

pytestmark = pytest.mark.slow

PATIENT = 'timeout = "10 min"'


@pytest.fixture
def redis(keep, tmp_path):
    return keep(Redis(tmp_path))


@pytest.fixture
def near(node_maker, redis):
    return node_maker(redis)(PATIENT)


@pytest.fixture
def far(node_maker, redis, keep):
    """The store has lacked its last two builds."""
    relay = keep(Delayed(redis.port, 0.05))
    node = node_maker(redis)(PATIENT, url=f"redis://127.0.0.1:{relay.port}/0")
    node.cli("run", "--", "true")
    for number in 8, 9:
        build(node, kernel(number))
    wait_until(lambda: len(redis.keys("entry")) == 2 and not redis.keys("lease"))
    node.mark()
    return node


@contextlib.contextmanager
def frozen(redis):
    redis.freeze()
    try:
        yield
    finally:
        redis.thaw()


def test_build_neither_waits_for_the_store_nor_is_lost(far, near, redis):
    with frozen(redis):
        made = build(far, kernel(1))
    wait_until(lambda: len(redis.keys("entry")) == 3)
    found = build(near, kernel(1))
    assert (made.origin, found.origin, found.binary) == ("compiled", "remote", made.binary)
    assert far.counted("remote_errors") == 0


def test_value_that_a_caller_makes_asks_the_store_first(far, near):
    for key in "ab":
        far.client.get_or_make(key, lambda: b"far", name="same")
    near.client.get_or_make("c", lambda: b"near")
    assert far.client.get_or_make("c", lambda: b"far", name="same") == b"near"


def test_hit_overtakes_the_build_and_ends_the_head_starts(far, near):
    sources = slow(1, 23), kernel(1)
    expected = [build(near, each).binary for each in sources]
    assert [build(far, each).binary for each in sources] == expected
    assert far.counted("compiles", "hits_by_origin.remote", "misses") == (0, 2, 1)


def test_variants_that_are_uploaded_together_are_all_listed(far, near, redis, tmp_path):
    require_compiler("cuda")
    source = '#define H "v.h"\n#include H\n__global__ void k(int *out) { *out = V; }'

    def origins(node):
        for number in range(4):
            write(tmp_path / "v.h", f"#define V {number}")
            yield node.client.compile(source, f"-I{tmp_path}", "cuda", arch="sm_90").origin

    assert set(origins(far)) == {"compiled"}
    far.cli("run", "--", "true")
    assert set(origins(near)) == {"remote"}


@pytest.mark.parametrize("first", ["near", "far"])
def test_long_build_is_still_made_by_one_node(far, near, redis, first):
    nodes, source = [near, far] if first == "near" else [far, near], slow(2, 24)
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(build, nodes[0], source)
        wait_until(lambda: redis.keys("lease"))
        origins = [build(nodes[1], source).origin, begun.result().origin]
    assert origins == ["remote", "compiled"]
    assert [each.counted("compiles") for each in nodes] == [1, 0]
