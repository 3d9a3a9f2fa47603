"""The daemon's reply to a build, as the way of a hit reads it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from compiled.client.transport.session import in_its_class
from compiled.protocol.frames import Fields

if TYPE_CHECKING:
    from compiled.protocol.records import Launch


class Served:
    """Has those fields of the message `Built` that a live program needs, with their defaults."""

    def __init__(self, reply: Fields) -> None:
        self.digest: str = reply["digest"]
        self.origin: str = reply["origin"]
        self.binary: bytes = reply["binary"]
        self.log: bytes = reply.get("log", b"")
        self.kernels: Sequence[Fields] = reply.get("kernels", ())
        self.flags: Sequence[bytes] = reply.get("flags", ())
        self.parameters: Mapping[str, int] = reply.get("parameters", {})
        self.self_contained: bool = reply.get("closed", False)
        self.driver_cache: Sequence[str] = reply.get("driver_cache", ())
        self.driver_files: Sequence[str] = reply.get("driver_files", ())
        self.launch_folder: str = reply.get("launch_folder", "")
        self.launches: tuple[Launch, ...] = ()
        if "launches" in reply:
            self.launches = in_its_class(reply).launches
