"""doctor."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import Literal

import click

from compiled import compilers, config, layer
from compiled.api.client import Client
from compiled.base.text import one_line
from compiled.cli.output import json_option, print_json
from compiled.errors import (
    CompiledError,
    DeniedError,
    RequestError,
    UnavailableError,
    UnservableError,
)
from compiled.protocol.records import Device, Record
from compiled.version import __version__


class Finding(Record, frozen=True):
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    cure: str = ""


def _config() -> Finding:
    try:
        return Finding("config", "ok", str(config.load().path or "none; the defaults hold"))
    except CompiledError as error:
        return Finding("config", "problem", error.message, "correct the file")


def _layer() -> Finding:
    try:
        library = layer.library()
    except OSError as error:
        return Finding("layer", "warning", str(error), "only `compiled run` and `env` need it")
    trial = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library]
    if said := subprocess.run(trial, capture_output=True, text=True).stderr.strip():
        cure = "install compiled again on this machine, on a file system without noexec"
        return Finding("layer", "problem", said.splitlines()[-1], cure)
    return Finding("layer", "ok", library)


def _linker(needed: bool) -> Finding:
    if path := shutil.which("ld"):
        return Finding("ld", "ok", path)
    cure = "PoCL needs it; install binutils and libc's development files"
    return Finding("ld", "problem" if needed else "warning", "`ld` is not on the PATH", cure)


def _daemon(client: Client) -> Iterator[Finding]:
    stats = client.stats()
    yield Finding("socket", "ok", f"{client.endpoint.path}, served by process {stats['pid']}")
    if stats["version"] == __version__:
        yield Finding("versions", "ok", f"compiled {__version__}, Python {sys.version.split()[0]}")
    else:
        detail = f"the daemon is {stats['version']} and this command {__version__}"
        yield Finding("versions", "warning", detail, "restart the daemon: `compiled stop`")
    for problem in stats["problems"]:
        detail, _, cure = problem.rpartition("; ")
        yield Finding("store", "problem", detail, cure)
    if not stats["problems"]:
        yield Finding("store", "ok", f"{stats['cache']}, {stats['entries']} entries")
    for name, status in stats["fleet"].items():
        if status.startswith("ok"):
            yield Finding(name, "ok", status)
        else:
            yield Finding(name, "problem", status, f"check [{name}] in the config, and its server")
    if not stats["confined"]:
        cure = "before other users share this daemon: a kernel with Landlock, and `confine = true`"
        yield Finding("workers", "warning", "workers are not confined", cure)


def _trial(client: Client, device: Device) -> Finding:
    what = f"{device.id} {device.name} ({device.platform} {device.driver_version})"
    source = f"// {os.urandom(8).hex()}\n".encode() + compilers.get(device.backend).trial_source
    try:
        digest = client.compile(source, backend=device.backend, device=device.id).digest
    except CompiledError as error:
        cure = "repair or update this driver; if it builds without compiled, try `confine = false`"
        return Finding("driver", "problem", f"{what} cannot build: {error}", cure)
    with contextlib.suppress(DeniedError):
        client.remove(digest)
    return Finding("driver", "ok", what)


def _findings() -> Iterator[Finding]:
    yield _config()
    devices: list[Device] = []
    with Client(fallback=False) as client:
        try:
            try:
                devices = client.devices()
            except (RequestError, UnservableError) as error:
                cure = "install an OpenCL driver, or check /etc/OpenCL/vendors and OCL_ICD_VENDORS"
                yield Finding("driver", "problem", error.message, cure)
            yield from (_trial(client, each) for each in {d.kind: d for d in devices}.values())
            yield from _daemon(client)
        except UnavailableError as error:
            cure = "check COMPILED_SOCKET, or run `compiled serve` to see why it does not start"
            yield Finding("socket", "problem", error.message, cure)
    yield _linker(needed=any(compilers.get(each.backend).needs_linker(each) for each in devices))
    yield _layer()


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check the set-up, and name the cure for each problem."""
    findings = list(_findings())
    if as_json:
        print_json(findings)
    else:
        for each in findings:
            click.echo(f"{each.status:8}{each.check:9}{one_line(each.detail)}")
            if each.cure:
                click.echo(f"{'':17}cure: {one_line(each.cure)}")
    sys.exit(any(each.status == "problem" for each in findings))


COMMANDS = (doctor,)
