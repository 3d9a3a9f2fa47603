"""What the blocking and the asyncio client have in common."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from compiled.client.transport.endpoint import Endpoint


class Policy(NamedTuple):
    """A client's settings. It can stand in for its client as the first argument of a call."""

    fallback: bool
    endpoint: Endpoint

    @property
    def policy(self) -> Policy:
        return self


class BaseClient:
    """A client's settings. Every call takes them as its first argument."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None = None,
        *,
        autostart: bool | None = None,
        fallback: bool = True,
        config: str | os.PathLike[str] | None = None,
    ) -> None:
        """`socket` and `autostart` default to what the environment says.

        The routines of `config` are this client's own, with any daemon. Unless it sets `library`,
        it is also the config of a daemon that this client starts. With `fallback=False`, what the
        daemon cannot serve is an error, and is not built in this process.
        """
        self.endpoint = Endpoint(_absolute(socket), autostart, _absolute(config))
        self.policy = Policy(fallback, self.endpoint)


def _absolute(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(os.path.abspath(path))
