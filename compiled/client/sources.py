"""Sources and headers, from the forms that callers give to bytes."""

from __future__ import annotations

import os
from collections.abc import Mapping

from compiled.errors import RequestError

Headers = Mapping[str, str | bytes]


def as_bytes(text: str | bytes) -> bytes:
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def checked_source(source: object) -> bytes:
    if not isinstance(source, str | bytes | bytearray | memoryview):
        raise RequestError(f"the source must be str or bytes, not {type(source).__name__}")
    return as_bytes(source) if isinstance(source, str) else bytes(source)


def header_contents(headers: Headers | None) -> dict[bytes, bytes]:
    if not headers:
        return {}
    from compiled.config import routines

    contents = {os.fsencode(name): as_bytes(text) for name, text in headers.items()}
    routines.check_header_names(contents)
    return contents
