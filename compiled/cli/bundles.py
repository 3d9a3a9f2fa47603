"""export and import."""

from __future__ import annotations

import click

from compiled.cli.output import json_option, print_json
from compiled.client import Client
from compiled.records import BundleSummary
from compiled.text import one_line


def _report(verb: str, summary: BundleSummary, as_json: bool) -> None:
    for warning in summary.warnings:
        click.echo(f"warning: {one_line(warning)}", err=True)
    if as_json:
        print_json(summary)
    else:
        click.echo(
            f"{verb} {summary.binaries} binaries, {summary.tuning} tuning entries, "
            f"{summary.runtimes} runtimes, {summary.pins} pins and {summary.recipes} recipes"
        )


@click.command()
@click.argument("file")
@click.option("--device", help="Only what is for these devices.")
@click.option("--routine", help="Only what is for this routine.")
@json_option
def export(file: str, device: str | None, routine: str | None, as_json: bool) -> None:
    """Write binaries, tuning data, pins and recipes to one file."""
    with Client() as client:
        _report("exported", client.export_bundle(file, device=device, routine=routine), as_json)


@click.command("import")
@click.argument("file")
@json_option
def import_(file: str, as_json: bool) -> None:
    """Merge a bundle in. It holds executable code, so trust its source."""
    with Client() as client:
        _report("imported", client.import_bundle(file), as_json)


COMMANDS = export, import_
