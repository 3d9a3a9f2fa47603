"""After some misses in a far store, a build begins while the store is still being asked."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.daemon.store.nodes import build
from tests.servers import Delayed, Redis
from tests.support import kernel, slow, wait_until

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
    """It has just made two short values with the name `short`, which the store lacked."""
    relay = keep(Delayed(redis.port, 0.05))
    node = node_maker(redis)(PATIENT, url=f"redis://127.0.0.1:{relay.port}/0")
    build(node, kernel(0))
    for key in "ab":
        node.client.get_or_make(key, lambda: b"value", name="short")
    wait_until(lambda: len(redis.keys("entry")) == 3 and not redis.keys("lease"))
    node.mark()
    return node


@contextlib.contextmanager
def frozen(redis):
    redis.freeze()
    try:
        yield
    finally:
        redis.thaw()


def test_short_value_neither_waits_for_the_store_nor_is_lost(far, near, redis):
    with frozen(redis):
        assert far.client.get_or_make("c", lambda: b"far", name="short") == b"far"
        assert far.client.get_or_make("c", lambda: b"again", name="short") == b"far"
    wait_until(lambda: len(redis.keys("entry")) == 4)
    assert near.client.get_or_make("c", lambda: b"near") == b"far"
    assert far.counted("remote_errors") == 0


def test_worker_compiles_before_the_store_has_answered(far, redis):
    with ThreadPoolExecutor() as pool, frozen(redis):
        built = pool.submit(build, far, kernel(1))
        wait_until(lambda: far.counted("compiles"))
    assert built.result().origin == "compiled"
    wait_until(lambda: len(redis.keys("entry")) == 4)


def test_value_that_may_be_long_asks_the_store_first(far, near):
    near.client.get_or_make("c", lambda: b"near")
    assert far.client.get_or_make("c", lambda: b"far", name="another") == b"near"


def test_hit_overtakes_the_build_and_ends_the_head_starts(far, near):
    source = slow(1, 23)
    expected = build(near, source).binary
    near.client.get_or_make("c", lambda: b"near")
    found = build(far, source)
    assert (found.origin, found.binary, far.counted("compiles")) == ("remote", expected, 0)
    assert far.client.get_or_make("c", lambda: b"far", name="short") == b"near"


@pytest.mark.parametrize("first", ["near", "far"])
def test_long_build_is_still_made_by_one_node(far, near, redis, first):
    nodes, source = [near, far] if first == "near" else [far, near], slow(2, 24)
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(build, nodes[0], source)
        wait_until(lambda: redis.keys("lease"))
        origins = [build(nodes[1], source).origin, begun.result().origin]
    assert origins == ["remote", "compiled"]
    assert [each.counted("compiles") for each in nodes] == [1, 0]


def test_value_that_proves_long_takes_a_lease(far, near, redis):
    def make():
        wait_until(lambda: redis.keys("lease"))
        waiting.append(pool.submit(near.client.get_or_make, "c", lambda: b"near"))
        wait_until(lambda: near.counted("remote_waits"))
        return b"far"

    with ThreadPoolExecutor() as pool:
        waiting = []
        assert far.client.get_or_make("c", make, name="short") == b"far"
    assert waiting[0].result() == b"far"
