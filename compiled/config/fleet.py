"""The config's [remote] and [dask] tables. No message quotes the url, which can hold a password."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeVar
from urllib.parse import SplitResult, parse_qs, urlsplit

import msgspec

from compiled.base.units import Seconds, Size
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
    max_size: Size = Size(20 << 30)  # of a folder
    endpoint: str | None = None  # of S3
    region: str | None = None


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
        _check_url(table)
    if isinstance(table, Dask) and table.scheduler:
        tls = table.scheduler.startswith("tls://")
        if (tls or with_files) and not (tls and table.ca_file and table.cert_file):
            raise ConfigError(
                "TLS for [dask] needs a tls:// `scheduler`, `ca_file` and `cert_file`"
            )
    files = (name for name, value in values.items() if value and name.endswith("_file"))
    paths = {name: str(folder / os.path.expanduser(values[name])) for name in files}
    return msgspec.structs.replace(table, **paths)


def default_timeout(table: Remote) -> Seconds:
    """A claim takes several round trips in a folder or a bucket, and each is slower."""
    return Seconds(3) if (table.url or "").startswith(("file:", "s3:")) else Remote().timeout


def _check_url(table: Remote) -> None:
    try:
        url = urlsplit(table.url or "")
        _ = url.port
    except ValueError:
        url = urlsplit("")
    if (table.endpoint or table.region) and url.scheme != "s3":
        raise ConfigError(
            "`endpoint` and `region` under [remote] need a `url` that begins with s3://"
        )
    if url.scheme in ("file", "s3"):
        _check_folder_or_bucket(table, url)
        return
    path = {"redis": r"/?\d*", "rediss": r"/?\d*", "unix": r"/[^&=@]+"}.get(url.scheme)
    if not (path and re.fullmatch(path, url.path)) or url.fragment or "@" in url.query:
        raise ConfigError(
            "`remote.url` must be like file:///folder, s3://bucket/prefix, redis://host:6379/0, "
            "rediss://... or unix:///path, with special characters of a password percent-encoded"
        )
    known = _QUERY | _TLS_QUERY if url.scheme == "rediss" else _QUERY
    if parse_qs(url.query).keys() - known:
        raise ConfigError(f"after its `?`, `remote.url` may only set {', '.join(sorted(known))}")
    if (table.ca_file or table.cert_file or table.key_file) and url.scheme != "rediss":
        raise ConfigError("TLS files under [remote] need a `url` that begins with rediss://")


def is_endpoint(text: str) -> bool:
    parts = re.fullmatch(
        r"(?a)https?://(?:[\w.-]+|\[[\da-f:]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", text
    )
    return parts is not None and int(parts[1] or 0) < 1 << 16


def _check_folder_or_bucket(table: Remote, url: SplitResult) -> None:
    if not table.max_size:
        raise ConfigError("`remote.max_size` must be more than 0")
    if url.query or url.fragment:
        raise ConfigError("in `remote.url`, write ? as %3F and # as %23; it takes no options")
    if url.scheme == "file":
        if url.netloc not in ("", "localhost") or not url.path.startswith("/") or "%00" in url.path:
            raise ConfigError("`remote.url` needs three slashes before a folder: file:///folder")
    elif not re.fullmatch(r"[\w.-]+", url.netloc):
        raise ConfigError(
            "`remote.url` must be like s3://bucket/prefix; a server goes in `endpoint`, "
            "and credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    if table.endpoint and not is_endpoint(table.endpoint):
        raise ConfigError("`remote.endpoint` must be like https://host:9000, without a password")
    if table.password_file or table.cert_file or table.key_file:
        raise ConfigError("`password_file`, `cert_file` and `key_file` are only for Redis")
