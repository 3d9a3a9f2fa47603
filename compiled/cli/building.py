"""build and prewarm."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from compiled import compilers
from compiled import config as configs
from compiled.api.client import Client
from compiled.base.text import one_line, printable
from compiled.base.units import show_size
from compiled.cli.output import json_option, print_json, print_table
from compiled.client.artifact import Artifact, Spec
from compiled.client.transport.session import OnProgress
from compiled.compilers.options import split
from compiled.errors import CompiledError, RequestError
from compiled.protocol import messages as m
from compiled.protocol.records import Outcome

_STATUSES = ("compiled", "cached", "skipped", "failed")


@click.command()
@click.argument("files", nargs=-1, required=True)
@click.option("--backend", help="opencl, cuda or hip. By default from --arch, or the ending.")
@click.option("--device", help="The device to build for. The first by default.")
@click.option("--arch", help="The architecture to build for, where no device is needed.")
@click.option("--options", default="", help='Compiler options, as in --options="-DN=4".')
@click.option("--name-expression", "names", multiple=True, help="A template to instantiate.")
@click.option("-o", "--output", metavar="OUT", help="Write the binary here; several to a folder.")
@json_option
def build(
    files: tuple[str, ...],
    backend: str | None,
    names: tuple[str, ...],
    device: str | None,
    arch: str | None,
    options: str,
    output: str | None,
    as_json: bool,
) -> None:
    """Build files in parallel."""
    targets = _targets(files, output)
    specs = []
    for file in files:
        source = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        # As with any compiler, a file finds the headers that lie beside it.
        beside = (b"-I", os.fsencode(folder)) if (folder := os.path.dirname(file)) else ()
        compiler = backend or _backend_for(file, arch)
        flags = beside + split(options)
        specs.append(Spec(source, flags, compiler, device, arch, name=file, name_expressions=names))
    with Client() as client:
        results = client.compile_many(specs, return_errors=True)

    for file, result, target in zip(files, results, targets, strict=True):
        if isinstance(result, Artifact) and target:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(result.binary)
        if not as_json:
            _print_result(file, result)
    if as_json:
        print_json([_describe(*each) for each in zip(files, results, strict=True)])
    sys.exit(any(isinstance(result, CompiledError) for result in results))


def _backend_for(file: str, arch: str | None) -> str:
    every = list(map(compilers.get, compilers.names()))
    by_arch = [each for each in every if each.names_architecture(arch or "")]
    by_ending = [each for each in every if each.file_ending == Path(file).suffix]
    return (by_arch or by_ending or every)[0].name


def _targets(files: Sequence[str], output: str | None) -> list[Path | None]:
    if output is None:
        return [None] * len(files)
    if len(files) == 1 and not os.path.isdir(output) and not output.endswith("/"):
        targets = [Path(output)]
    else:
        targets = [Path(output, Path(file).stem + ".bin") for file in files]
    sources = {os.path.realpath(file) for file in files}
    for target, count in Counter(targets).items():
        if count > 1:
            raise RequestError(f"two of the files would be written to {target}")
        if os.path.realpath(target) in sources:
            raise RequestError(f"the output {target} would overwrite a source")
    return list(targets)


def _print_result(file: str, result: Artifact | CompiledError) -> None:
    if isinstance(result, CompiledError):
        click.echo(f"{one_line(file)}: {printable(str(result))}", err=True)
        return
    if result.log.strip():
        click.echo(printable(result.log.rstrip()), err=True)
    how = f"not cached ({result.passed_through})" if result.passed_through else result.origin
    click.echo(one_line(f"{file}: {how}, {show_size(len(result.binary))} for {result.device}"))


def _describe(file: str, result: Artifact | CompiledError) -> dict[str, object]:
    if isinstance(result, CompiledError):
        return {"file": file, "error": result.message, "code": result.code, "log": result.log}
    fields = ("origin", "digest", "device", "seconds", "log", "passed_through", "lowered_names")
    return {"file": file, "size": len(result.binary)} | {f: getattr(result, f) for f in fields}


@click.command()
@click.option("--config", metavar="FILE", help="The config, instead of the one in force.")
@click.option("--catalogue", is_flag=True, help="Build the routines that ship with compiled.")
@click.option("--recorded", is_flag=True, help="Build what was asked for before.")
@click.option("--clblast", is_flag=True, help="Build all of the installed CLBlast.")
@click.option("--arch", multiple=True, help="For CUDA and HIP, as in sm_80,sm_90,gfx90a.")
@json_option
def prewarm(
    config: str | None,
    catalogue: bool,
    recorded: bool,
    clblast: bool,
    arch: tuple[str, ...],
    as_json: bool,
) -> None:
    """Build every routine for every device, and return when all is stored."""
    if arch and (catalogue or clblast) and not (config or recorded):
        raise RequestError("--arch is for --recorded, and a config's CUDA and HIP routines")
    listed = " ".join(arch).replace(",", " ").split()
    started = time.monotonic()
    outcomes: list[Outcome] = []
    with Client(config=config) as client, progress_bar() as on_progress:
        if catalogue:
            outcomes += client.prewarm(configs.catalogue(), on_progress=on_progress)
        if recorded:
            outcomes += client.prewarm_recorded(architectures=listed, on_progress=on_progress)
        if clblast:
            outcomes += client.prewarm_clblast(on_progress=on_progress)
        if config or not (catalogue or recorded or clblast):
            outcomes += client.prewarm(config, architectures=listed, on_progress=on_progress)
    seconds = time.monotonic() - started
    totals = {status: sum(each.status == status for each in outcomes) for status in _STATUSES}
    if as_json:
        print_json(totals | {"seconds": round(seconds, 3), "outcomes": outcomes})
    else:
        print_summary(outcomes)
        click.echo(
            ", ".join(f"{n} {status}" for status, n in totals.items()) + f" in {seconds:.1f} s"
        )
    sys.exit(totals["failed"] > 0)


@contextlib.contextmanager
def progress_bar() -> Iterator[OnProgress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)

        def update(news: m.Progress) -> None:
            latest = news.outcome and f"{news.outcome.routine} {news.outcome.precision}"
            bar.update(
                task, completed=news.done, total=news.total, description=one_line(latest or "")
            )

        yield update


def print_summary(outcomes: Sequence[Outcome]) -> None:
    groups: dict[tuple[str, str], list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault((outcome.routine, outcome.device), []).append(outcome)
    print_table(
        ["routine", "device", *(f">{status}" for status in _STATUSES), ">compile time"],
        (
            (
                *key,
                *(sum(each.status == status for each in group) or "" for status in _STATUSES),
                f"{sum(each.seconds for each in group if each.status == 'compiled'):.1f} s",
            )
            for key, group in groups.items()
        ),
    )
    for detail, count in Counter(o.detail for o in outcomes if o.status == "skipped").items():
        click.echo(f"skipped {count}: {one_line(detail)}")
    for each in outcomes:
        if each.status == "failed":
            what = " ".join(filter(None, (each.routine, each.precision, each.variant)))
            click.echo(f"failed: {one_line(what)}: {printable(each.detail)}", err=True)


COMMANDS = build, prewarm
