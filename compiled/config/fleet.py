"""The config's [remote] and [dask] tables. No message quotes the url, which can hold a password."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeVar
from urllib.parse import parse_qs, urlsplit

import msgspec

from compiled.base.units import Seconds
from compiled.errors import ConfigError

MISSING_EXTRA = "it needs: pip install 'compiled-daemon[fleet]'"
_QUERY = {"db", "username", "password", "client_name"}
_TLS_QUERY = {
    f"ssl_{n}" for n in ("ca_certs", "certfile", "keyfile", "cert_reqs", "check_hostname")
}


class Secured(msgspec.Struct, frozen=True, kw_only=True):
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None


class Remote(Secured, frozen=True):
    url: str | None = None
    secret_file: str | None = None
    password_file: str | None = None
    read_only: bool = False
    prefix: str = "compiled"
    expiry: Seconds = Seconds(30 * 86400)
    timeout: Seconds = Seconds(1)
    lease: Seconds = Seconds(5)
    wait: Seconds = Seconds(120)


class Dask(Secured, frozen=True):
    scheduler: str | None = None
    timeout: Seconds = Seconds(3)


T = TypeVar("T", Remote, Dask)


def resolved(table: T, folder: Path) -> T:
    """Checked, and with its files' paths relative to `folder`."""
    values = msgspec.structs.asdict(table)
    if min(table.timeout, values.get("lease", 1)) <= 0:
        raise ConfigError("a `timeout` or `lease` must be longer than 0")
    with_files = bool(table.ca_file or table.cert_file or table.key_file)
    if isinstance(table, Remote) and table.url is not None:
        _check_url(table.url, with_files)
    if isinstance(table, Dask) and table.scheduler:
        tls = table.scheduler.startswith("tls://")
        if (tls or with_files) and not (tls and table.ca_file and table.cert_file):
            raise ConfigError(
                "TLS for [dask] needs a tls:// `scheduler`, `ca_file` and `cert_file`"
            )
    files = (name for name, value in values.items() if value and name.endswith("_file"))
    paths = {name: str(folder / os.path.expanduser(values[name])) for name in files}
    return msgspec.structs.replace(table, **paths)


def _check_url(text: str, with_files: bool) -> None:
    try:
        url = urlsplit(text)
        _ = url.port
    except ValueError:
        url = urlsplit("")
    path = {"redis": r"/?\d*", "rediss": r"/?\d*", "unix": r"/[^&=@]+"}.get(url.scheme)
    if not (path and re.fullmatch(path, url.path)) or url.fragment or "@" in url.query:
        raise ConfigError(
            "`remote.url` must be like redis://host:6379/0, rediss://... or unix:///path, "
            "with any special characters of a password percent-encoded"
        )
    known = _QUERY | _TLS_QUERY if url.scheme == "rediss" else _QUERY
    if parse_qs(url.query).keys() - known:
        raise ConfigError(f"after its `?`, `remote.url` may only set {', '.join(sorted(known))}")
    if with_files and url.scheme != "rediss":
        raise ConfigError("TLS files under [remote] need a `url` that begins with rediss://")
