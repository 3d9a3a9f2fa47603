"""What the pipeline needs to know of one request, whoever would produce its entry."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from compiled.errors import CompiledError
from compiled_daemon.model.entry import Entry, Label, Meta
from compiled_daemon.pipeline.flights import Flights, Key
from compiled_daemon.pipeline.queues import Ticket


class Wanted(ABC):
    digest: str
    label: Label
    ticket: Ticket
    has_manifests = False
    """Whether `digest` leaves out the files that are read, and so names a list of entries."""
    is_shared = True
    """Whether its entry goes through the shared tier."""
    takes_lease = True
    can_be_stopped = False
    """Whether its producer's work ends when `produce` is cancelled."""
    patience: float | None = None
    """How many seconds it waits for another node's lease, if not as long as the config says."""
    formers: Sequence[Wanted] = ()
    """The same request under the keys of earlier releases. These are only looked up."""

    async def may_suit(self, meta: Meta) -> bool:
        """Whether a listed entry's manifest holds for this caller."""
        return True

    async def suits(self, entry: Entry) -> bool:
        return entry.meta.digest == self.digest

    def flight_key(self, name: str, flights: Flights) -> Key:
        """Requests with equal keys wait for one piece of work."""
        return name, ""

    def kinship(self, attempt: int) -> object:
        """If another's entry did not suit, those with equal results of this try again together."""
        return None

    async def shares(self, failure: CompiledError) -> bool:
        """Hears that another request's attempt has failed. Returns whether its own would too."""
        return False

    async def check(self) -> None:  # noqa: B027 (Most have nothing to check.)
        """Raises if an attempt is known to be in vain."""

    def turn(self) -> AbstractAsyncContextManager[object]:
        """Waits until the machine has room for the work, and holds that room."""
        return contextlib.nullcontext()

    @abstractmethod
    async def produce(self, reason: str) -> Entry | None:
        """Returns the new entry, or None to ask for another turn. `reason` explains the miss.

        Raises CompileError if the input is at fault.
        """
