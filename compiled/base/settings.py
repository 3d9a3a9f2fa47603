"""Where things are, from the environment. Clients and the daemon agree through this module."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

SYSTEM_SOCKET = Path("/run/compiled/daemon.sock")
COMPILERS = ("opencl", "nvrtc", "hiprtc", "triton", "cuda-driver", "nvcc", "jax", "inductor")
"""The names under which builds are counted, and which `skip` takes."""
OWN_VARIABLES = frozenset(
    f"COMPILED_{name}"
    for name in (
        *("AUTOSTART", "CACHE_DIR", "CONFIG", "DISABLE", "IMPORT_PATH", "PYTHON", "PYTHONPATH"),
        *("READ_ONLY_DIRS", "REMOTE_SECRET", "SOCKET", "TALLY", "TERMINALS", "TRACE"),
        "TRUSTED_UID",
    )
)
"""Those that stand for no key of the config."""
_OFF = ("0", "false", "no", "off")


def path_in(name: str) -> Path | None:
    value = os.environ.get(name)
    return Path(os.path.abspath(os.path.expanduser(value))) if value else None


def paths_in(name: str) -> list[str]:
    given = os.environ.get(name, "").strip().split(":")
    return [os.path.abspath(os.path.expanduser(each)) for each in given if each]


def disabled() -> bool:
    return os.environ.get("COMPILED_DISABLE", "").lower() not in ("", *_OFF)


def compiler_of(backend: str) -> str:
    return {"cuda": "nvrtc", "hip": "hiprtc"}.get(backend, backend)


def is_skipped(compiler: str) -> bool:
    return compiler in skipped()


def skipped() -> list[str]:
    return os.environ.get("COMPILED_SKIP", "").lower().replace(",", " ").split()


def autostart() -> bool:
    return os.environ.get("COMPILED_AUTOSTART", "").lower() not in _OFF


def chosen_cache_dir() -> Path | None:
    return path_in("COMPILED_CACHE_DIR")


def runtime_dir() -> Path:
    """A folder for this user on this host. It is not under HOME, which hosts may share."""
    base = path_in("XDG_RUNTIME_DIR")
    if base and os.access(base, os.W_OK) and base.stat().st_uid == os.geteuid():
        return base / "compiled"
    # TMPDIR is not the first choice: batch systems give each job its own, and the jobs should share
    # one daemon. layer/common/endpoint.c has the same list.
    others = path_in("TMPDIR"), Path("/dev/shm"), chosen_cache_dir(), path_in("HOME")
    usable = (each for each in (Path("/tmp"), *others) if each and os.access(each, os.W_OK))
    return next(usable, Path("/tmp")) / f"compiled-{os.geteuid()}"


def make_private(folder: Path) -> None:
    """Create a folder for this user alone, and refuse one that another user put there."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")


def socket_path() -> Path:
    if path := path_in("COMPILED_SOCKET"):
        return path
    # Each cache folder has its own daemon, so that what a client builds lands where it said.
    if cache := chosen_cache_dir():
        return runtime_dir() / f"daemon-{zlib.crc32(os.fsencode(cache)):08x}.sock"
    return runtime_dir() / "daemon.sock"


def client_socket_path() -> Path:
    """Where to connect: to the system's daemon, if this user may and has none of their own."""
    path = socket_path()
    chosen = path_in("COMPILED_SOCKET") or chosen_cache_dir()
    shared = not chosen and not os.path.exists(path) and os.access(SYSTEM_SOCKET, os.W_OK)
    return SYSTEM_SOCKET if shared else path


def may_start_own_daemon() -> bool:
    """Whether autostart is on, and builds would not go to the system's daemon."""
    return autostart() and client_socket_path() != SYSTEM_SOCKET


def trusted_owners() -> set[int]:
    named = os.environ.get("COMPILED_TRUSTED_UID", "")
    return {0, os.geteuid(), int(named) if named.isdecimal() else 0}


def config_path() -> Path | None:
    """The config file in force. One named by the environment is returned even if it is missing."""
    if path := path_in("COMPILED_CONFIG"):
        return path
    # `compiled run` comes here, and importing platformdirs would add a third to its time.
    home = os.environ.get("XDG_CONFIG_HOME", "").strip() or os.path.expanduser("~/.config")
    for path in Path(home, "compiled"), Path("/etc/compiled"):
        if os.path.isfile(path / "config.toml"):
            return path / "config.toml"
    return None


def config_variables() -> dict[str, str]:
    """Returns the variables that are meant to set a key of the config, rightly spelt or not."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("COMPILED_") and value and name not in OWN_VARIABLES
        if not (name.startswith("COMPILED_TEST_") or _names_a_service(name, value))
    }


def _names_a_service(name: str, value: str) -> bool:
    """Kubernetes gives every pod such variables for a service with a name like compiled-redis."""
    is_address = name.endswith("_PORT") and "://" in value
    return is_address or "_SERVICE_" in name or "_PORT_" in name


def may_have_shared_tier() -> bool:
    """Answers without parsing the config, which would delay `compiled run`."""
    if os.environ.get("COMPILED_REMOTE_URL"):
        return True
    try:
        lines = path.read_bytes().splitlines() if (path := config_path()) else []
    except OSError:
        return False
    return any(b"remote" in line.partition(b"#")[0] for line in lines)


def shipped(name: str) -> Path:
    """A data folder of the project: inside an installed package, or beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def variables(prefixes: tuple[bytes, ...]) -> tuple[bytes, ...]:
    """NAME=value for each variable whose name begins with one of `prefixes`."""
    environ = os.environb
    return tuple(sorted(b"%s=%s" % (n, environ[n]) for n in environ if n.startswith(prefixes)))


def read_only_dirs() -> list[str]:
    return paths_in("COMPILED_READ_ONLY_DIRS")
