"""config and logs."""

from __future__ import annotations

import os

import click

from compiled import config as configs
from compiled.api.client import Client
from compiled.base import settings
from compiled.base.text import one_line
from compiled.cli.output import json_option, print_json, print_table
from compiled.client.calls import service
from compiled.config import listing
from compiled.errors import RequestError, UnavailableError
from compiled.protocol import messages as m


def _of_running_daemon() -> m.Settings | None:
    try:
        with Client() as client:
            return client.run(service.settings_in_force(client))
    except UnavailableError as error:
        if error.reason != "no-daemon":
            raise
        return None


@click.command()
@json_option
def config(as_json: bool) -> None:
    """Show the values in force, and where each came from.

    They are those of the running daemon, or else those that the next one would have.
    """
    running = _of_running_daemon()
    rows = running.rows if running else listing.rows(configs.load()) + listing.from_environment()
    warnings = list(service.not_in_force(running)) if running else []
    if as_json:
        print_json({"running": bool(running), "settings": rows, "not_in_force": warnings})
        return
    print_table(["key", "value", "from"], ((row.key, row.value, row.origin) for row in rows))
    for each in warnings:
        click.echo(f"warning: {one_line(each)}", err=True)


@click.command()
@click.option("-n", "--lines", type=click.IntRange(0), default=50, show_default=True)
@click.option("-f", "--follow", is_flag=True, help="Go on printing what is added.")
def logs(lines: int, follow: bool) -> None:
    """Show the log of the running daemon, or else of the last one that a client started."""
    running = _of_running_daemon()
    place = os.fsdecode(running.log) if running else f"{settings.socket_path()}.log"
    if place in ("journal", "user-journal"):
        unit = "--unit" if place == "journal" else "--user-unit"
        command = ["journalctl", "--no-pager", f"{unit}=compiled.service", f"--lines={lines}"]
        command += ["--follow"] if follow else []
    elif os.path.isfile(place):
        command = ["tail", "-n", str(lines), *(["-F"] if follow else []), place]
    elif running:
        raise RequestError("this daemon logs to the terminal or the pipe that it was started with")
    else:
        raise RequestError(f"no daemon is running, and none has left a log at {place}")
    os.execvp(command[0], command)


COMMANDS = config, logs
