"""Lets any part ask the daemon to stop, and wait until it has."""

from __future__ import annotations

import asyncio


class Shutdown:
    def __init__(self) -> None:
        self.wanted = asyncio.Event()
        self.finished = asyncio.Event()

    async def request(self) -> None:
        self.wanted.set()
        await self.finished.wait()
