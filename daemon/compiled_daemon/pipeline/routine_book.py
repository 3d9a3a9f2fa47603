"""The routines that the daemon knows: the catalogue's, the config's, and those of clients."""

from __future__ import annotations

from cachetools import LRUCache

from compiled import config as configs
from compiled.errors import RequestError, unknown
from compiled.protocol.records import Routine, TuningEntry
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.model.caller import DAEMON, Caller


class RoutineBook:
    def __init__(self, config: LiveConfig) -> None:
        self._config = config
        self._client_routines: LRUCache[tuple[int, str], Routine] = LRUCache(8192)  # by user
        self._loaded: dict[str, Routine] = {}
        config.follow(self._loaded.clear)

    @property
    def _routines(self) -> dict[str, Routine]:
        """They are read at first use, which a daemon in a container may never come to."""
        if not self._loaded:
            every = *configs.catalogue(), *self._config.now.routines
            self._loaded.update((each.name, each) for each in every)
        return self._loaded

    def add(self, caller: Caller, routine: Routine) -> None:
        """For this user, the routine wins over the daemon's own of that name."""
        self._client_routines[caller.uid, routine.name] = routine

    def names(self, caller: Caller) -> list[str]:
        own = [caller.own_routine.routine.name] if caller.own_routine else []
        return [
            *self._routines,
            *(n for uid, n in self._client_routines if uid == caller.uid),
            *own,
        ]

    def _callers(self, name: str, caller: Caller) -> Routine | None:
        if caller.own_routine and caller.own_routine.routine.name == name:
            return caller.own_routine.routine
        return self._client_routines.get((caller.uid, name))

    def find(self, name: str, caller: Caller) -> Routine | None:
        return self._callers(name, caller) or self._routines.get(name)

    def require(self, name: str, caller: Caller) -> tuple[Routine, Caller]:
        """Returns the routine of that name, and who reads its files."""
        if theirs := self._callers(name, caller):
            return theirs, caller
        if name not in self._routines:
            raise RequestError(unknown("routine", name, self.names(caller)))
        return self._routines[name], DAEMON

    def tuned_kernels(self, caller: Caller) -> list[str]:
        """Returns every name for which `fixed_tuning` may have an entry."""
        in_config = (each.kernel for each in self._config.now.tuning_entries)
        return list(dict.fromkeys((*self.names(caller), *in_config)))

    def fixed_tuning(
        self, caller: Caller, kernel: str, routine: Routine | None
    ) -> list[TuningEntry]:
        """Returns the config's entries for a kernel, and the defaults of its routine."""
        own = caller.own_routine
        every = own.tuning if own and own.tuning else self._config.now.tuning_entries
        entries = [each for each in every if each.kernel == kernel]
        if routine and routine.parameters:
            entries.append(TuningEntry(kernel, routine.parameters, source="default"))
        return entries
