"""New containers: an empty home, no running daemon and no config file."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from compiled import layer

COMPILED = sys.executable, "-m", "compiled"


class Container:
    """Each time that it is emptied, it is a new container with the same paths."""

    def __init__(self, folder, **variables):
        self.folder, self.home = folder, Path(tempfile.mkdtemp(dir=folder))
        self.variables = dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), self.home)
        self.variables |= {"XDG_CACHE_HOME": self.home / "cache", "OPENBLAS_NUM_THREADS": 1}
        self.variables |= {"COMPILED_AUTOSTART": 1} | variables
        self.empty()

    def empty(self):
        # A daemon that has stopped may still be removing its own files.
        shutil.rmtree(self.home.rename(tempfile.mkdtemp(dir=self.folder)), ignore_errors=True)
        (self.home / "cache").mkdir(parents=True)  # Without it, PyTorch turns its cache off.
        # An installed package ships these, and a checkout would compile them in each container.
        (built,) = {Path(each).parent for each in (layer.library(), layer.observer())}
        if built.name.startswith("layer-"):
            shutil.copytree(built, self.home / "compiled" / built.name)
        return self

    def call(self, *command, **variables):
        """Returns what the command printed."""
        given = {name: str(value) for name, value in (self.variables | variables).items()}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(command, env=os.environ | given, cwd=self.folder, **options)
        if done.returncode:
            raise RuntimeError(done.stderr[-3000:])
        return done.stdout

    def serve(self, *command, **variables):
        """Returns what the command printed under `compiled run`, and the summary."""
        file = self.home / f"summary-{os.urandom(4).hex()}"
        said = self.call(*COMPILED, "run", "--summary-file", file, "--", *command, **variables)
        return said, json.loads(file.read_text())

    def stop(self):
        self.call(*COMPILED, "stop")

    def seconds_directly(self, *command):
        """The command's last line begins with the seconds of its work."""
        return _seconds_in(self.empty().call(*command))

    def seconds_as_pod(self, *command, hits, compiles, **store):
        try:
            said, summary = self.empty().serve(*command, **store)
        finally:
            self.stop()
        assert (summary["hits"], summary["compiles"]) == (hits, compiles), summary
        return _seconds_in(said)


def _seconds_in(said):
    return float(said.splitlines()[-1].split()[0])
