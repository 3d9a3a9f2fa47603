"""How to start another Python process that can import this very package."""

from __future__ import annotations

import os
import sys

# The interpreter, or its packages, may need these to start at all.
NEEDED = (
    "HOME",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "PYTHONCOERCECLOCALE",
    "PYTHONDONTWRITEBYTECODE",
    "PYTHONHOME",
    "PYTHONNOUSERSITE",
    "PYTHONPYCACHEPREFIX",
    "PYTHONUSERBASE",
    "PYTHONUTF8",
)
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


def interpreter() -> str | None:
    """Returns None if there is none: `sys.executable` may be a frozen application, or a host."""
    if getattr(sys, "frozen", False):
        return None
    if os.path.basename(sys.executable or "").startswith(("python", "pypy", "platform-python")):
        return sys.executable
    beside = os.path.join(sys.prefix, "bin", "python{}.{}".format(*sys.version_info))
    return beside if os.access(beside, os.X_OK) else None


def variables() -> dict[str, str]:
    """Returns the variables for a child, which leave out the application's own modules.

    PYTHONPATH has only the folders of our two packages. Other folders of installed packages are
    in COMPILED_IMPORT_PATH, which is searched last, so that they can supply but never shadow.
    """
    import site
    from importlib.util import find_spec

    usual = {*site.getsitepackages(), site.getusersitepackages()}
    origins = (spec and spec.origin for spec in map(find_spec, ("compiled", "compiled_daemon")))
    homes = [os.path.dirname(os.path.dirname(os.path.abspath(each))) for each in origins if each]
    others = filter(_holds_packages, map(os.path.abspath, filter(None, sys.path)))
    result = {name: os.environ[name] for name in NEEDED if name in os.environ}
    for name, folders in ("PYTHONPATH", homes), ("COMPILED_IMPORT_PATH", others):
        result[name] = ":".join(each for each in dict.fromkeys(folders) if each not in usual)
    return result


def _holds_packages(folder: str) -> bool:
    try:
        return any(name.endswith((".dist-info", ".egg-info")) for name in os.listdir(folder))
    except OSError:
        return False


def extend_import_path() -> None:
    """A child calls this before it imports a dependency."""
    sys.path += filter(None, os.environ.get("COMPILED_IMPORT_PATH", "").split(":"))
