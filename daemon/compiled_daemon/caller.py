"""On whose behalf the daemon acts."""

from __future__ import annotations

import os
from collections.abc import Sequence

from compiled import files
from compiled import messages as m
from compiled.records import File

OWNER = os.geteuid()


class Caller:
    """The daemon itself. A client's request is a subclass, whose files the client reads."""

    uid = OWNER
    pid = 0

    @property
    def trusted(self) -> bool:
        return self.uid in (OWNER, 0)

    async def read(self, paths: Sequence[bytes]) -> Sequence[File | None]:
        return tuple(map(files.read, paths))

    async def tell(self, news: m.Message) -> None:
        """Send a message that does not end the request."""


DAEMON = Caller()
