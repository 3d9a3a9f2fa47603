"""Reads the files that hold the fleet's secrets and keys."""

from __future__ import annotations

from pathlib import Path

from compiled.config.fleet import Secured
from compiled.errors import ConfigError


def read_secret(path: str) -> bytes:
    try:
        return Path(path).read_bytes().strip()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def check_tls_files(config: Secured) -> None:
    for path in filter(None, (config.ca_file, config.cert_file, config.key_file)):
        read_secret(path)
