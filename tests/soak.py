"""Many clients against a daemon that is being hurt: python -m tests.soak [--help].

Workers and the daemon are killed, entries damaged and, as root, the disk filled. Every binary must
be that of its request, and every acknowledged runtime must be there at the end. Then, without
kills, the daemon's memory and descriptors must stay flat.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import compiled
from tests.daemons import Daemon
from tests.support import first_context, result_of_binary, write

HANG_SECONDS = 120
SHAPES = compiled.shapes(["int32[1]"])
# The daemon may say that it is away or cannot serve, but only a bad source is a CompileError.
TURNED_AWAY = compiled.UnavailableError, compiled.UnservableError


def source_of(number):
    body = f"kernel void k(global int *out) {{ *out = {number} + V; }}"
    return f"#include <v.h>\n{body}\nkernel void NAME(only{number}, V)() {{}}"


class Soak:
    def __init__(self, folder, given):
        self.given = given
        self.random = random.Random(given.seed)
        config = '[cache]\nmemory_size = "200 kB"\nmax_size = "8 MB"\n[limits]\ndrain_time = 1'
        self.daemon = Daemon(folder, config)
        self.counts = Counter()
        self.acknowledged = Counter()
        self.binaries = {}
        self.left = 0
        for value in 0, 1000:
            header = f"#define V {value}\n#define JOIN(a, b) a##_##b\n#define NAME(a, b) JOIN(a, b)"
            write(folder / f"inc{value}/v.h", header)

    async def build(self, client):
        number, value = self.random.randrange(self.given.programs), self.random.choice((0, 1000))
        options = ["-I", f"{self.daemon.folder}/inc{value}"]
        artifact = await client.compile(source_of(number), options, export=False)
        name = f"only{number}_{value}"
        assert name in [each.name for each in artifact.kernels] and name.encode() in artifact.binary
        self.binaries[hash(artifact.binary)] = artifact, number + value
        self.counts[artifact.origin] += 1

    async def record(self, client):
        key = self.random.randrange(20)
        try:
            await client.record_runtime("soak", SHAPES, 1, parameters={"KEY": key})
        except compiled.DatabaseError:
            self.counts["refused writes"] += 1
        else:
            self.acknowledged[key] += 1

    async def reject(self, client):
        with contextlib.suppress(compiled.CompileError):
            await client.compile("#error on purpose")
            raise AssertionError("a bad source was built")

    async def abandon(self, client):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.build(client), 0.002)

    async def look(self, client):
        await self.random.choice((client.stats, client.pins, client.list_parameters))()

    async def client(self):
        acts, weights = (
            (self.build, self.record, self.look, self.abandon, self.reject),
            (880, 40, 59, 20, 1),
        )
        async with compiled.AsyncClient(
            self.daemon.socket, autostart=False, fallback=False
        ) as client:
            while self.left > 0:
                self.left -= 1
                try:
                    async with asyncio.timeout(HANG_SECONDS):
                        await self.random.choices(acts, weights)[0](client)
                except TURNED_AWAY:
                    self.counts["turned away"] += 1
                    await asyncio.sleep(0.5)

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.start()

    def kill_worker(self):
        for pid in self.daemon.workers()[:1]:
            os.kill(pid, signal.SIGKILL)

    def damage(self):
        files = self.daemon.entry_files()
        for file in self.random.sample(files, min(2, len(files))):
            data = bytearray(file.read_bytes() or b"x")
            data[self.random.randrange(len(data))] ^= 1
            file.write_bytes(data if self.random.random() < 0.5 else data[: len(data) // 2])

    def fill_disk(self):
        ballast = self.daemon.cache / "ballast"
        if os.path.ismount(self.daemon.cache):
            subprocess.run(
                ["dd", "if=/dev/zero", f"of={ballast}", "bs=64k", "count=1000"], capture_output=True
            )
            time.sleep(0.5)
            ballast.unlink()

    async def phase(self, requests, faults):
        """Returns the daemon's resident megabytes and descriptors when it has come to rest."""
        self.left = requests
        clients = asyncio.gather(*(self.client() for _ in range(self.given.clients)))
        step = max(1, requests // max(1, self.given.faults))
        plan = [faults[n % len(faults)] for n in range(self.given.faults)] if faults else []
        self.random.shuffle(plan)
        for number, fault in enumerate(plan, 1):
            while self.left > requests - number * step + step // 2 and not clients.done():
                await asyncio.sleep(0.005)
            with contextlib.suppress(OSError):  # the victim went by itself
                await asyncio.to_thread(fault)
                self.counts[fault.__name__] += 1
        await clients
        while self.daemon.stats()["building"]:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
        process = Path(f"/proc/{self.daemon.process.pid}")
        resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        # Each worker has a socket, and how many there are depends on the moment.
        descriptors = len([*(process / "fd").iterdir()]) - len(self.daemon.workers())
        return round(resident / 1e6, 1), descriptors

    async def run(self):
        self.daemon.start()
        faults = self.kill_daemon, self.kill_worker, self.damage, self.fill_disk
        await self.phase(self.given.requests * 6 // 10, faults)
        marks = [await self.phase(self.given.requests // 10, ()) for _ in range(4)]
        self.kill_daemon()
        stored = {m.parameters["KEY"]: m.samples for m in self.daemon.client.top_options("soak")}
        lost = sum(max(0, count - stored.get(key, 0)) for key, count in self.acknowledged.items())
        context = first_context()
        wrong = sum(result_of_binary(context, a) != value for a, value in self.binaries.values())
        report = {"wrong": wrong, "lost": lost, "launched": len(self.binaries), "marks": marks}
        print(json.dumps(report | {"acknowledged": self.acknowledged.total()} | self.counts))
        (memory, descriptors), (last_memory, last_descriptors) = marks[1], marks[-1]
        return (
            not (wrong or lost) and last_memory < memory * 1.1 and last_descriptors <= descriptors
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "clients": 200,
        "requests": 100_000,
        "programs": 20,
        "faults": 40,
        "seed": 1,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if os.geteuid() == 0 and not given.inside:  # a small disk that only this run sees
        os.execvp("unshare", ["unshare", "--mount", *sys.orig_argv, "--inside"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.environ["POCL_CACHE_DIR"] = f"{folder}/pocl"
        soak = Soak(Path(folder), given)
        if given.inside:
            soak.daemon.cache.mkdir()
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=48m", "none", soak.daemon.cache], check=True
            )
            stack.callback(subprocess.run, ["umount", "--lazy", soak.daemon.cache])
        stack.callback(soak.daemon.close)
        return 0 if asyncio.run(soak.run()) else 1


if __name__ == "__main__":
    sys.exit(main())
