"""On whose behalf the daemon acts."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

from compiled.errors import DeniedError
from compiled.protocol import files
from compiled.protocol import messages as m
from compiled.protocol.records import File, OwnRoutine

OWNER = os.geteuid()
SHARED = -1  # in place of a uid: stored by the owner, and in force for all users


def is_trusted(uid: int) -> bool:
    return uid in (OWNER, 0)


class Caller:
    """The daemon itself. A client's request is a subclass, whose files the client reads."""

    uid = OWNER
    pid = 0
    own_routine: OwnRoutine | None = None  # that came with the request
    reports_folders = True  # A client of the first release does not, which its first answer shows.

    @property
    def is_connected(self) -> bool:
        return True

    @property
    def trusted(self) -> bool:
        return is_trusted(self.uid)

    def require_trust(self, action: str) -> None:
        if not self.trusted:
            raise DeniedError(f"only the daemon's owner (uid {OWNER}) or root may {action}")

    @property
    def scope(self) -> int:
        """Whose tuning data its changes go to."""
        return SHARED if self.trusted else self.uid

    async def read(
        self, paths: Sequence[bytes], piece: tuple[int, int] | None = None
    ) -> Sequence[File | None]:
        return await asyncio.to_thread(lambda: tuple(files.read(path, piece) for path in paths))

    async def look(
        self, paths: Sequence[bytes], stamps: Sequence[bytes]
    ) -> Sequence[File | bool | None]:
        """As `read`, with folders too. True stands for a file that still has its stamp."""
        return await asyncio.to_thread(lambda: tuple(map(files.look, paths, stamps)))

    async def tell(self, news: m.Message) -> None:
        """Send a message that does not end the request."""


DAEMON = Caller()
