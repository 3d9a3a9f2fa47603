"""run and env."""

from __future__ import annotations

import json
import shlex

import click

from compiled import layer
from compiled.cli.output import json_option, print_json
from compiled.cli.run import run as become


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--summary", is_flag=True, help="Afterwards, say what this run gained.")
@click.option("--summary-file", metavar="FILE", help="Write that to a file, as one JSON object.")
@click.option(
    "--strict",
    is_flag=True,
    help="Exit with 125 if nothing can be cached, or if the shared tier does not work.",
)
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...], summary: bool, summary_file: str | None, strict: bool) -> None:
    """Run an unmodified application, with its builds served by the daemon.

    These are served: OpenCL, NVRTC, HIP RTC, Triton, torch.compile, JAX, nvcc with the host
    compilers of run-time builders, and what NVIDIA's driver caches (PTX, nvJitLink, cuDNN and
    cuFFT).

    With a shared tier, or as a container's first process, it returns when the builds are saved.
    """
    become(command, summary=summary, strict=strict, summary_file=summary_file)


def _line(form: str, name: str, value: str | None) -> str:
    if value is None:
        return f"set --erase --global {name}" if form == "fish" else f"unset {name}"
    pair = f"{name}={value}"
    # Unlike other shells, fish reads a backslash between single quotes as an escape.
    for_fish = value.replace("\\", "\\\\").replace("'", "\\'")
    forms = {
        "shell": f"export {name}={shlex.quote(value)}",
        "fish": f"set --global --export {name} '{for_fish}'",
        "systemd": "Environment=" + json.dumps(pair.replace("%", "%%"), ensure_ascii=False),
        "mpirun": f"-x {shlex.quote(pair)}",
    }
    return forms.get(form, pair)


@click.command()
@click.option(
    "--format",
    "form",
    type=click.Choice(["shell", "fish", "systemd", "mpirun", "plain"]),
    default="shell",
    show_default=True,
    help="fish: pipe it to `source`. mpirun: Open MPI's -x arguments. plain: NAME=value lines.",
)
@click.option("--unset", is_flag=True, help="Print what undoes `compiled env` in this shell.")
@json_option
def env(form: str, unset: bool, as_json: bool) -> None:
    """Print the variables that `run` sets, as in: eval "$(compiled env)"."""
    if unset and form not in ("shell", "fish"):
        raise click.UsageError(f"--unset is for a shell, and the format {form} cannot unset")
    variables = layer.variables_without() if unset else layer.variables()
    if as_json:
        print_json(variables)
        return
    lines = (_line(form, name, value) for name, value in variables.items())
    click.echo((" " if form == "mpirun" else "\n").join(lines))


COMMANDS = run, env
