"""install-service: the shipped systemd units, fitted to this installation."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from compiled.base import settings
from compiled.cli.output import json_option, print_json
from compiled.errors import ConfigError

_SYSTEM_UNITS = Path("/etc/systemd/system")
_ACCOUNTS = Path("/etc/sysusers.d")
_TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
_HIDDEN = (Path("/home"), Path("/root"), Path("/run/user"), *_TEMPORARY)  # by the system unit
_ELSEWHERE = "install compiled in a virtual environment such as /opt/compiled"
_PROBE = "import compiled.cli.main, compiled_daemon, json, sys; print(json.dumps(sys.path))"


@click.command("install-service")
@click.option("--user", is_flag=True, help="A service for this user, instead of the system's.")
@click.option(
    "--dir", "folder", metavar="DIR", help="Write the files here, not where systemd looks."
)
@click.option("--force", is_flag=True, help="Replace files that were edited.")
@json_option
def install_service(user: bool, folder: str | None, force: bool, as_json: bool) -> None:
    """Write systemd units that run this installation."""
    units = Path(os.path.abspath(folder)) if folder else _unit_folder(user)
    accounts = (units if folder else _ACCOUNTS) / "compiled.conf"
    shipped = settings.shipped("systemd")
    scope = shipped / ("user" if user else "system")
    files = {
        units / "compiled.service": _fitted((scope / "compiled.service").read_text(), user),
        units / "compiled.socket": (scope / "compiled.socket").read_text(),
    }
    if not user:
        files[accounts] = (shipped / "sysusers.d/compiled.conf").read_text()
    try:
        if not force and (edited := [str(path) for path in files if _edited(path)]):
            raise ConfigError(
                f"{', '.join(edited)}: edited, or not written by this command; keep your changes "
                f"in a drop-in (`{_systemctl(user)} edit compiled`), then run again with --force"
            )
        for path, text in files.items():
            _write(path, _stamped(text.encode()))
    except PermissionError as error:
        cure = "choose another --dir" if user or folder else "run this as root, or give --user"
        raise ConfigError(f"cannot write the units to {units}: {error.strerror}; {cure}") from None
    commands = list(_commands(user, units, accounts))
    if as_json:
        print_json({"files": list(map(str, files)), "commands": commands})
        return
    for path in files:
        click.echo(f"wrote {path}")
    click.echo("\n  ".join(["To start the service, now and from now on:", *commands]))
    if not user:
        click.echo("To admit a user, from their next login:\n  usermod -aG compiled USER")


def _unit_folder(user: bool) -> Path:
    if not user:
        return _SYSTEM_UNITS
    import platformdirs

    return platformdirs.user_config_path("systemd") / "user"


def _systemctl(user: bool) -> str:
    return "systemctl --user" if user else "systemctl"


def _commands(user: bool, units: Path, accounts: Path) -> Iterator[str]:
    if not user:
        yield f"systemd-sysusers {shlex.quote(str(accounts))}"
    # Given its path, systemctl links a unit that lies where systemd does not look.
    place = Path() if units == _unit_folder(user) else units
    names = shlex.join(str(place / f"compiled.{kind}") for kind in ("socket", "service"))
    yield f"{_systemctl(user)} daemon-reload"
    yield f"{_systemctl(user)} enable --now {names}"


def _fitted(unit: str, user: bool) -> str:
    # In the program's name, "$$" is unescaped for argv[0] but not for the file to run, and Python
    # needs both. The prefix ":" turns variables off.
    program = _quoted(f":{sys.executable}" if "$" in sys.executable else sys.executable)
    lines = [f"ExecStart={program} -P -m compiled serve"]
    imports = _import_path(user)
    if not user:
        lines += [f"BindReadOnlyPaths={_quoted(str(each))}" for each in _to_bind(imports)]
    return re.sub(r"(?m)^ExecStart=.*$", lambda _: "\n".join(lines), unit)


def _quoted(path: str) -> str:
    if not path.isprintable() or set(path) & set("\"'\\"):
        raise ConfigError(
            f"systemd cannot use {path!r}, which has a quote, a backslash or an unprintable "
            f"character; {_ELSEWHERE}"
        )
    return '"' + path.replace("%", "%%") + '"'


def _import_path(user: bool) -> list[str]:
    """sys.path of the service: it has no PYTHONPATH, and the system's has no ~/.local."""
    command = [sys.executable, "-EP" if user else "-I", "-c", _PROBE]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        lacking = "PYTHONPATH" if user else "PYTHONPATH and your own site-packages"
        raise ConfigError(
            f"{sys.executable} cannot load compiled without {lacking}, as the service must; "
            f"{_ELSEWHERE}",
            log=result.stderr.strip().rpartition("\n")[2],
        )
    return list(json.loads(result.stdout.splitlines()[-1]))


def _installation(imports: list[str]) -> list[Path]:
    """The outermost folders that the interpreter needs, by the names it uses and their targets."""
    program = Path(sys.executable)
    needed = {program.parent, *map(Path, (sys.prefix, sys.base_prefix, *imports))}
    while program.is_symlink():
        program = Path(os.path.normpath(program.parent.resolve() / program.readlink()))
        needed.add(program.parent)
    needed = {name for each in needed if each.exists() for name in (each, each.resolve())}
    return sorted(each for each in needed if needed.isdisjoint(each.parents))


def _to_bind(imports: list[str]) -> Iterator[Path]:
    """The folders that the system unit would hide. Refuses what its user could not read."""
    for folder in _installation(imports):
        if folder in _HIDDEN or folder.parent in (Path("/home"), Path("/run/user")):
            raise ConfigError(f"the service would have to see all of {folder}; {_ELSEWHERE}")
        hidden = any(map(folder.is_relative_to, _HIDDEN))
        # Above a bound folder, systemd makes new ones that all may enter.
        for each in (folder,) if hidden else (folder, *folder.parents):
            rights = stat.S_IROTH if each == folder else 0
            if each.is_dir():
                rights |= stat.S_IXOTH
            if each.stat().st_mode & rights != rights:
                chmod = "chmod -R o+rX" if each == folder else "chmod o+x"
                raise ConfigError(
                    f"the service's user cannot read {each}; run "
                    f"`{chmod} {shlex.quote(str(each))}`, or {_ELSEWHERE}"
                )
        temporary = any(map(folder.is_relative_to, _TEMPORARY))
        if temporary or folder.stat().st_uid != 0:
            flaw = "temporary" if temporary else "not owned by root"
            click.echo(
                f"compiled: warning: {folder} is {flaw}"
                ", and whoever replaces it decides what code the daemon's clients run",
                err=True,
            )
        if hidden:
            yield folder


def _stamped(body: bytes) -> bytes:
    """The checksum tells a file that this command wrote from one that was edited since."""
    checksum = hashlib.sha256(body).hexdigest()[:16].encode()
    return b"# Written by `compiled install-service`; checksum %s\n%s" % (checksum, body)


def _edited(path: Path) -> bool:
    if path.is_symlink():  # masked, or linked to another unit
        return True
    if not path.exists():
        return False
    content = path.read_bytes()
    return content != _stamped(content.partition(b"\n")[2])


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".compiled-") as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(path)


COMMANDS = (install_service,)
