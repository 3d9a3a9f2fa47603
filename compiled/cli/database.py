"""db, tune, pin and unpin."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import click

from compiled.api.client import Client
from compiled.base.text import one_line
from compiled.cli.building import progress_bar
from compiled.cli.output import json_option, print_json, print_table
from compiled.compilers.options import split
from compiled.errors import RequestError
from compiled.protocol import tensors
from compiled.protocol.records import Launch, PinEntry, Tuning, TuningEntry

_device = click.option("--device", help="The device. The first by default.")
_precision = click.option("--precision", default="", help="A name or number. Single by default.")
_SHAPES = 'As in "float32[64,32] float32[32] -> float32[64]".'


def _shown(parameters: Mapping[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in parameters.items())


def _where(entry: TuningEntry) -> str:
    return " / ".join((entry.vendor, entry.type, entry.architecture or "-", entry.device))


def _print_tuning(found: Tuning, as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    click.echo(one_line(f"{found.kernel} {found.precision} on {found.device}"))
    click.echo(one_line(f"  {_shown(found.parameters)}"))
    click.echo(one_line(f"  from: {found.source}, for {_where(found.entry)}"))
    if found.missing:
        click.echo(one_line(f"  not in force until {', '.join(found.missing)} is imported too"))


def _print_entries(entries: list[TuningEntry], as_json: bool) -> None:
    if as_json:
        print_json(entries)
        return
    rows = ((e.kernel, e.precision, e.source, _where(e), _shown(e.parameters)) for e in entries)
    print_table(["kernel", "precision", "source", "for", "parameters"], rows)


def _print_count(verb: str, count: int, as_json: bool) -> None:
    if as_json:
        print_json({verb: count})
    else:
        click.echo(f"{verb} {count}")


def _numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,18}([,x]\d{1,18})*", text):
        raise RequestError(f'expected a size such as "256,256", not {text!r}')
    return tuple(map(int, re.split("[,x]", text)))


@click.group()
def db() -> None:
    """The tuning database."""


@db.command()
@click.argument("kernel")
@_precision
@_device
@json_option
def get(kernel: str, precision: str, device: str | None, as_json: bool) -> None:
    """Show the parameters in force, and the entry that won."""
    with Client() as client:
        _print_tuning(client.get_parameters(kernel, precision, device), as_json)


@db.command("set")
@click.argument("kernel")
@click.argument("values", metavar="NAME=VALUE...", nargs=-1, required=True)
@_precision
@_device
@json_option
def set_(
    kernel: str, values: tuple[str, ...], precision: str, device: str | None, as_json: bool
) -> None:
    """Override every parameter of a kernel on one device."""
    parameters = {}
    for value in values:
        if not (match := re.fullmatch(r"(\w+)=(-?\d+)", value)):
            raise RequestError(f"expected NAME=integer, not {value!r}")
        parameters[match[1]] = int(match[2])
    with Client() as client:
        _print_tuning(client.override_parameters(kernel, parameters, precision, device), as_json)


@db.command()
@click.argument("kernel")
@click.option("--precision", default="", help="Only this precision.")
@_device
@click.option("--results", is_flag=True, help="Also remove what was tuned or imported.")
@json_option
def reset(kernel: str, precision: str, device: str | None, results: bool, as_json: bool) -> None:
    """Remove a kernel's overrides on one device."""
    with Client() as client:
        count = client.reset_parameters(kernel, precision, device, results=results)
    _print_count("removed", count, as_json)


@db.command("import")
@click.argument("files", nargs=-1, required=True)
@json_option
def import_(files: tuple[str, ...], as_json: bool) -> None:
    """Import the JSON files of CLBlast's tuners: all of them, or none."""
    with Client() as client:
        _print_entries(client.import_parameters(*files), as_json)


@db.command()
@click.argument("kernel", required=False)
@json_option
def ls(kernel: str | None, as_json: bool) -> None:
    """List the entries."""
    with Client() as client:
        _print_entries(client.list_parameters(kernel), as_json)


@db.command()
@click.argument("routine")
@click.option("-k", "--count", type=click.IntRange(1), default=5, show_default=True)
@click.option("--shapes", help=_SHAPES)
@_device
@json_option
def top(routine: str, count: int, shapes: str | None, device: str | None, as_json: bool) -> None:
    """Show the fastest measured options, for each shapes."""
    wanted = tensors.parse(shapes) if shapes else None
    with Client() as client:
        found = client.top_options(routine, wanted, count, device=device)
    if as_json:
        print_json(found)
        return
    print_table(
        ["shapes", ">median", ">samples", "parameters", "options"],
        (
            (
                *(tensors.show(each.shapes), f"{each.median * 1000:.4g} ms", each.samples),
                *(_shown(each.parameters), " ".join(each.options)),
            )
            for each in found
        ),
    )


@db.command()
@click.argument("routine")
@click.option("-k", "--keep", type=click.IntRange(0), required=True)
@_device
@json_option
def prune(routine: str, keep: int, device: str | None, as_json: bool) -> None:
    """Keep only the fastest measured options, for each shapes."""
    with Client() as client:
        _print_count("removed", client.prune_options(routine, keep, device=device), as_json)


@db.command()
@click.argument("routine", required=False)
@json_option
def pins(routine: str | None, as_json: bool) -> None:
    """List the pinned programs."""
    with Client() as client:
        _print_pins(client.pins(routine), as_json)


def _print_pins(found: Iterable[PinEntry], as_json: bool) -> None:
    if as_json:
        print_json(found)
        return
    rows = (
        (p.routine, tensors.show(p.shapes), p.device, ", ".join(n.kernel for n in p.launches))
        for p in found
    )
    print_table(["routine", "shapes", "device", "kernels"], rows)


@click.command()
@click.argument("routine")
@click.argument("file")
@click.option("--shapes", required=True, help=_SHAPES)
@click.option(
    "--launch", "launches", multiple=True, required=True, help="KERNEL:GLOBAL[:LOCAL], in order."
)
@click.option("--options", default="", help="Compiler options.")
@click.option("--backend", default="opencl", show_default=True)
@click.option("--name-expression", "names", multiple=True, help="A template to instantiate.")
@click.option("--device", "--arch", help="The device or architecture. The first by default.")
@json_option
def pin(
    routine: str,
    file: str,
    shapes: str,
    launches: tuple[str, ...],
    options: str,
    backend: str,
    names: tuple[str, ...],
    device: str | None,
    as_json: bool,
) -> None:
    """Serve a hand-written source for a routine, shapes and device."""
    parsed = []
    for text in launches:
        kernel, *sizes = re.split(r"(?<!:):(?!:)", text)
        if len(sizes) not in (1, 2):
            raise RequestError(f'expected a launch such as "gemm:256,256:16,16", not {text!r}')
        parsed.append(Launch(kernel, *map(_numbers, sizes)))
    flags = b"-I", os.fsencode(os.path.dirname(file) or "."), *split(options)
    source, wanted = Path(file).read_bytes(), tensors.parse(shapes)
    with Client() as client:
        made = client.pin(
            routine,
            wanted,
            source,
            parsed,
            options=flags,
            backend=backend,
            device=device,
            name_expressions=names,
        )
    _print_pins([made], as_json)


@click.command()
@click.argument("routine")
@click.option("--shapes", help=f"Only for these. {_SHAPES}")
@click.option("--device", help="Only for these devices.")
@json_option
def unpin(routine: str, shapes: str | None, device: str | None, as_json: bool) -> None:
    """Remove a routine's pins."""
    with Client() as client:
        count = client.unpin(routine, tensors.parse(shapes) if shapes else None, device=device)
    _print_count("removed", count, as_json)


@click.command()
@click.argument("routine")
@_precision
@_device
@click.option("--size", help='The problem, as in "512,512,512" for gemm.')
@click.option("--trials", type=click.IntRange(1), default=40, show_default=True)
@json_option
def tune(
    routine: str, precision: str, device: str | None, size: str | None, trials: int, as_json: bool
) -> None:
    """Find and store the fastest parameters of a catalogue routine."""
    sizes = _numbers(size) if size else None
    with Client() as client, progress_bar() as bar:
        result = client.tune(routine, precision, device, size=sizes, trials=trials, on_progress=bar)
    speedup = result.default_seconds / result.seconds
    if as_json:
        print_json(result._asdict() | {"speedup": speedup})
        return
    click.echo(one_line(f"{routine} {result.precision} on {result.device}"))
    click.echo(f"  tried {result.tried}, rejected {len(result.rejected)}")
    click.echo(
        f"  default {result.default_seconds * 1000:9.3f} ms  {_shown(result.default_parameters)}"
    )
    click.echo(f"  stored  {result.seconds * 1000:9.3f} ms  {_shown(result.parameters)}")
    click.echo(f"  {speedup:.2f}x as fast as the default")
    if result.overridden:
        click.echo(f"  an override still wins; `compiled db reset {routine}` removes it")


COMMANDS = db, tune, pin, unpin
