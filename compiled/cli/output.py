"""Tables and JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click
import msgspec

from compiled.base.text import one_line

if TYPE_CHECKING:
    from rich.table import Table

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _plain(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    assert isinstance(value, bytes)
    return os.fsdecode(value)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=_plain))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name begins with ">" is aligned to the right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(
            name.lstrip(">"), justify="right" if name[0] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(one_line(str(cell))) for cell in row))
    return table


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # one row to a line, for grep
    console.print(table(columns, rows))
