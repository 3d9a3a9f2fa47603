"""Authenticates what is stored in the shared tier, together with the key that it is stored under.

Format 1: the byte 1, an HMAC-SHA-256 of that byte, the key's length, the key and the rest, and then
the content as a zlib stream.
"""

from __future__ import annotations

import hmac
import os
import zlib

from compiled.config.fleet import Remote
from compiled.errors import ConfigError
from compiled_daemon.base.secrets import read_secret

_VERSION = b"\1"


def find_secret(config: Remote) -> bytes:
    secret = os.environb.get(b"COMPILED_REMOTE_SECRET", b"").strip()
    credential = os.path.join(os.environ.get("CREDENTIALS_DIRECTORY", "/dev/null"), "remote-secret")
    if not secret and (config.secret_file or os.path.exists(credential)):
        secret = read_secret(config.secret_file or credential)
    if not secret:
        raise ConfigError(
            "there is no secret to authenticate binaries with; "
            "set COMPILED_REMOTE_SECRET, or `secret_file` under [remote]"
        )
    return secret


def _tag(secret: bytes, key: str, body: bytes) -> bytes:
    name = key.encode()
    return _VERSION + hmac.digest(secret, _VERSION + len(name).to_bytes(4) + name + body, "sha256")


def seal(secret: bytes, key: str, content: bytes) -> bytes:
    body = zlib.compress(content, 1)
    return _tag(secret, key, body) + body


def unseal(secret: bytes, key: str, sealed: bytes) -> bytes | None:
    """Nothing of it is parsed before it has proved genuine."""
    tag, body = sealed[:33], sealed[33:]
    return zlib.decompress(body) if hmac.compare_digest(tag, _tag(secret, key, body)) else None
