"""Real Redis and Dask, on loopback."""

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys

from tests.support import ROOT, require, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


class Server:
    """A process in a group of its own."""

    def __init__(self, command, port=None, **variables):
        self.command, self.port = list(map(str, command)), port
        self._environment = os.environ | {name: str(value) for name, value in variables.items()}
        self.start()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(
            self.command, env=self._environment, process_group=0, **quiet
        )
        wait_until(lambda: self.process.poll() is not None or self._listens())
        assert self.process.poll() is None, self.command

    def _listens(self):
        with socket.socket() as link:
            return self.port is None or not link.connect_ex(("127.0.0.1", self.port))

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Redis(Server):
    def __init__(self, folder, *options, tls=False):
        require(shutil.which("redis-server"), "redis-server is not installed")
        require(importlib.util.find_spec("redis"), "the fleet extra is not installed")
        port = free_port()
        where = ("--port", 0, "--tls-port", port) if tls else ("--port", port)
        fixed = "--bind", "127.0.0.1", "--save", "", "--dir", folder
        super().__init__(["redis-server", *where, *fixed, *options], port)
        self.url = f"redis://127.0.0.1:{port}/0"

    def call(self, *command):
        import redis

        with redis.Redis(host="127.0.0.1", port=self.port, protocol=2) as client:
            return client.execute_command(*command)

    def keys(self, kind):
        return sorted(self.call("KEYS", f"compiled:1:{kind}:*"))


def scheduler(*options):
    require(importlib.util.find_spec("distributed"), "the fleet extra is not installed")
    port = free_port()
    command = [sys.executable, "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1"]
    web = "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    return Server([*command, "--port", port, *web, *options], port)


def dask_worker(address, folder, *options, **variables):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1"]
    command += ["--no-nanny", "--nthreads=1", "--local-directory", folder, *options]
    command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    own = {"COMPILED_CACHE_DIR": folder, "PYTHONPATH": f"{ROOT}:{ROOT}/daemon"}
    return Server(command, **own | variables)


def certificate(folder, name="localhost"):
    """A self-signed one for loopback, and its key."""
    require(shutil.which("openssl"), "openssl is not installed")
    files = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 2"
    names = "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), *names, "-out", files[0], "-keyout", files[1]],
        check=True,
        capture_output=True,
    )
    return files
