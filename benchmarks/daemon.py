"""The daemon alone: its round trip, under load and with many entries."""

import contextlib
import hashlib
import os
import random
import socket
import statistics
import subprocess
import time
from pathlib import Path

from benchmarks.lab import Row, in_turns, timed
from compiled_daemon.store import entry_file as entries
from tests.daemons import Wire
from tests.support import endless, kernel, wait_until

SIZE = 200_000


def _hit(daemon):
    """A call that hits a binary of 200 kB: a real entry, padded on disk."""
    source = kernel(1)
    daemon.client.compile(source, export=False)
    daemon.stop()
    (file,) = daemon.entry_files()
    entry = entries.decode(file.read_bytes(), file.name)
    file.write_bytes(entries.encode(entry._replace(binary=entry.binary.ljust(SIZE, b"x"))))
    daemon.start()
    assert len(daemon.client.compile(source).binary) == SIZE
    return lambda: daemon.client.compile(source)


def _latencies(call, count=1000, pause=0.0):
    samples = []
    for _ in range(count):
        samples.append(timed(call))
        if pause:
            time.sleep(pause)
    return samples


def round_trip(lab):
    hit, path, payload = _hit(lab.daemon()), lab.folder / "echo", os.urandom(SIZE)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # Or else, in some runs, the echo would get and give back memory for each message.
    steady = dict.fromkeys(("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"), str(1 << 24))
    inbox = bytearray(SIZE)
    with (
        subprocess.Popen(
            lab.script("echo", path, str(SIZE)), env=os.environ | steady, **pipes
        ) as server,
        socket.socket(socket.AF_UNIX) as link,
    ):
        server.stdout.readline()
        link.connect(str(path))

        def echo():
            link.sendall(payload)
            assert link.recv_into(inbox, SIZE, socket.MSG_WAITALL) == SIZE

        measures = (lambda c=call: statistics.median(_latencies(c, 300)) for call in (hit, echo))
        yield Row("Hit round trip, 200 kB", "asyncio echo", *in_turns(6 * lab.repeats, *measures))


def busy(lab):
    daemon = lab.daemon("[limits]\ndrain_time = 0")
    hit = _hit(daemon)

    def p99(loaded):
        with Wire(daemon.socket) as wire:
            for n in range(1, lab.cores + 1) if loaded else ():
                wire.send(n, type="build", source=endless(n).encode())
            wait_until(lambda: daemon.stats()["building"] == lab.cores * loaded)
            time.sleep(2 * loaded)
            result = statistics.quantiles(_latencies(hit, 2000, 0.001), n=100)[98]
        daemon.restart()
        hit()
        return result

    samples = in_turns(lab.repeats, lambda: p99(True), lambda: p99(False))
    yield Row("Hits at p99, every worker compiling", "idle", *samples)


def _fill(daemon, count):
    model = entries.Entry(entries.Meta("", "opencl", "", ""), bytes(1000))
    for number in range(count):
        digest = hashlib.sha256(b"%d" % number).hexdigest()
        (folder := daemon.cache / "binaries" / digest[:2]).mkdir(parents=True, exist_ok=True)
        (folder / digest).write_bytes(entries.encode(model.with_meta(digest=digest)))


def listing(lab):
    _fill(daemon := lab.daemon(), 20_000)
    assert len(daemon.cli("ls").stdout.splitlines()) == 20_002

    def listed(rivals):
        """Each rival is a process that spins at our priority, and ends if this one does."""
        spin = ["sh", "-c", "while kill -0 $PPID; do :; done"]
        with contextlib.ExitStack() as stack:
            for _ in range(rivals):
                rival = stack.enter_context(subprocess.Popen(spin))
                stack.callback(rival.kill)
            return timed(daemon.cli, "ls")

    samples = in_turns(lab.repeats, lambda: listed(lab.cores), lambda: listed(0))
    yield Row("`ls` of 20,000 entries, every core busy", "idle", *samples)


def scale(lab):
    """Twenty real entries lie among copies under other keys, and each hit reads the disk."""
    sources = list(map(kernel, range(20)))
    daemons = []
    for count in 100_000, 10_000:
        daemons.append(daemon := lab.daemon("[cache]\nmemory_size = 0"))
        for source in sources:
            daemon.client.compile(source, export=False)
        daemon.stop()
        _fill(daemon, count - len(sources))
    os.sync()

    def cycle(daemon):
        start = timed(lambda: daemon.start().client.compile(sources[0]))
        wait_until(lambda: daemon.stats()["entries"] >= 10_000)
        hit = statistics.median(_latencies(lambda: daemon.client.compile(random.choice(sources))))
        assert not daemon.workers() and not daemon.counted("compiles")
        pages = int(Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1])
        with contextlib.closing(daemon):
            return start, hit, pages * os.sysconf("SC_PAGE_SIZE") / 1e6

    many, few = in_turns(lab.repeats, *(lambda d=each: cycle(d) for each in daemons))
    for place, work in enumerate(["Start to first hit", "Hit from disk", "Idle memory"]):
        samples = ([each[place] for each in side] for side in (many, few))
        yield Row(f"{work}, 100,000 entries", "10,000", *samples, "MB" if place == 2 else "s")
