"""The shared tier, on a Redis on loopback."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

from benchmarks.lab import Row, UnavailableError, in_turns, timed
from tests.servers import Redis
from tests.support import wait_until

NODES = 4


def _traffic(redis):
    stats = redis.call("INFO", "stats")
    names = "total_commands_processed", "total_net_input_bytes", "total_net_output_bytes"
    return [stats[name] for name in names]


def fleet(lab):
    if not shutil.which("redis-server"):
        raise UnavailableError("redis-server is not installed")
    redis = lab.enter_context(contextlib.closing(Redis(lab.folder)))
    config = f'workers = 1\n[remote]\nurl = "{redis.url}"'
    nodes = [lab.daemon(config, COMPILED_REMOTE_SECRET="benchmark") for _ in range(NODES)]
    first, source = nodes[0], lab.gemm.read_text()

    def build(origin):
        if origin != "memory":
            first.client.clear()
        if origin == "compiled":
            redis.call("FLUSHALL")
        made = []
        seconds = timed(lambda: made.append(first.client.compile(source, export=False)))
        assert made[0].origin == origin
        wait_until(lambda: not redis.keys("lease"))
        return seconds

    build("compiled")
    origins = "compiled", "remote", "memory"
    cold, remote, local = in_turns(3 * lab.repeats, *(lambda o=each: build(o) for each in origins))
    yield Row("Remote hit, GEMM", "a cold build", remote, cold)
    yield Row("Remote hit, GEMM", "a local hit", remote, local)

    def prewarm(group):
        for node in group:
            node.client.clear()
        before = _traffic(redis)
        with ThreadPoolExecutor(len(group)) as pool:
            list(pool.map(lambda node: node.client.prewarm_clblast(), group))
        return [(now - was) / len(group) for was, now in zip(before, _traffic(redis), strict=True)]

    redis.call("FLUSHALL")
    first.mark()
    together, late = prewarm(nodes), prewarm(nodes[:1])
    assert sum(node.counted("compiles") for node in nodes) == len(redis.keys("entry"))
    work, against = "Redis, for a node that finds all of CLBlast", f"each of {NODES} that build it"
    for place, (unit, scale) in enumerate([("commands", 1), ("kB in", 1e3), ("kB out", 1e3)]):
        yield Row(work, against, [late[place] / scale], [together[place] / scale], unit)
