"""The daemon's life: it starts, serves, finishes what it has begun, and exits."""

from __future__ import annotations

import asyncio
import contextlib
import operator
import os
import signal
import time
from typing import NamedTuple

from compiled import config as configs
from compiled.base import settings
from compiled.base.sockets import Peer
from compiled.base.text import one_line
from compiled.client.transport import autostart
from compiled.config import Config
from compiled.errors import CompiledError
from compiled.version import __version__
from compiled_daemon.base.folders import Folders
from compiled_daemon.base.live_config import LiveConfig
from compiled_daemon.base.logs import log
from compiled_daemon.base.tasks import Tasks
from compiled_daemon.model.caller import OWNER
from compiled_daemon.server import inheritance, systemd
from compiled_daemon.server.address import Address, Inherited
from compiled_daemon.server.installation import Installation
from compiled_daemon.server.listener import Server
from compiled_daemon.server.parts import Parts

_ON_DEMAND_IDLE_SECONDS = 600
_LOOK_SECONDS = 1
_STANDBY_LOOK_SECONDS = 0.1
_INSTALLATION_CHANGED = "its installation has changed or is gone"
_FIXED_AT_START = ("group", "metrics", "remote", "dask", "cache.read_only")


class StartOptions(NamedTuple):
    workers: int | None = None
    on_demand: bool = False
    config: str | os.PathLike[str] | None = None
    standby_for: int = 0  # a process; compiled/client/transport/autostart.py explains a standby


def _is_running(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")


async def serve(config: Config, arguments: StartOptions) -> None:
    sock = systemd.inherited_socket()
    # A client's daemon is that user's alone, whatever /etc/compiled says of the system's.
    group = None if arguments.on_demand or not config.group else str(config.group)
    path = settings.socket_path()
    if arguments.standby_for:
        if not _is_running(arguments.standby_for):
            return
        path = autostart.standby_of(path)
    address = Inherited(sock) if sock else Address(path, group)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(address.release)
        folders = Folders(service=not arguments.on_demand)
        on_failure.callback(folders.close)
        live = LiveConfig(config, arguments.workers)
        parts = Parts(live, folders)
        if config.metrics.port and not arguments.on_demand:
            from compiled_daemon.server import metrics

            metrics.start(config.metrics, parts.counters, parts.status)
        on_failure.pop_all()
    arguments = arguments._replace(config=arguments.config or settings.path_in("COMPILED_CONFIG"))
    os.chdir("/")  # keep no file system busy
    with contextlib.closing(folders):
        lifecycle = Lifecycle(live, parts, address, arguments)
        await lifecycle.start()
        log.info(
            "compiled %s serves %s with %d workers; the cache is in %s",
            __version__,
            address.path,
            live.budget,
            folders.cache,
        )
        await lifecycle.run()


class Lifecycle:
    def __init__(
        self,
        config: LiveConfig,
        parts: Parts,
        address: Address | Inherited,
        arguments: StartOptions,
    ) -> None:
        self._config = config
        self._installation = Installation()
        self._parts = parts
        self._address = address
        self._arguments = arguments
        self._server = Server(config, parts.handlers, self)
        self._stopping = parts.shutdown.wanted
        self._stopped = parts.shutdown.finished
        self._draining: asyncio.Task[None] | None = None
        self._is_called = asyncio.Event()
        self._notifier = systemd.Notifier(managed=not arguments.on_demand)

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, self._interrupt)
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        if self._arguments.standby_for:
            loop.add_signal_handler(signal.SIGUSR1, self._is_called.set)
        await self._server.listen(self._address.socket)

    async def run(self) -> None:
        if self._arguments.on_demand:
            with contextlib.suppress(OSError):
                os.write(1, b"ready\n")
            os.dup2(2, 1)
        else:
            self._parts.background.start(self._parts.prewarmer.at_start())
        if self._arguments.standby_for and not await self._stand_by():
            self._let_go()
            self._server.hang_up()
            await self._parts.close(saves_totals=False)  # The home may have been removed.
            return
        watches = Tasks()
        watches.start(self._watch_idleness())
        watches.start(self._watch_installation())
        watches.start(self._parts.totals.keep_saving())
        watches.start(self._parts.recorded.follow_drivers(at_start=not self._arguments.on_demand))
        if self._parts.tier:
            watches.start(self._parts.tier.check())
            if self._arguments.on_demand:
                watches.start(self._parts.tier.connect_ahead())
        watches.start(self._server.drop_stalled())
        self._notifier.send("READY=1")
        reporting = asyncio.create_task(self._report())
        await self._stopping.wait()
        self._notifier.send("STOPPING=1")
        await watches.cancel()
        await self._shut_down()
        reporting.cancel()
        signal.set_wakeup_fd(-1)  # The loop closes that socket before it removes its handlers.

    async def _stand_by(self) -> bool:
        """Returns True once it serves the real socket, and False if it is to exit."""
        deadline = time.monotonic() + _ON_DEMAND_IDLE_SECONDS
        while not self._is_called.is_set():
            is_of_use = _is_running(self._arguments.standby_for) and time.monotonic() < deadline
            if self._stopping.is_set() or not is_of_use:
                return False
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_called.wait(), _STANDBY_LOOK_SECONDS)
        try:
            config = configs.in_force(self._arguments.config)
            if self._stopping.is_set() or config != self._config.now:
                return False
            address = Address(settings.socket_path(), None)
        except CompiledError:  # The client starts another daemon, which will say what is wrong.
            return False
        self._address.release()
        self._address = address
        await self._server.move_to(address.socket)
        return True

    async def _report(self) -> None:
        counters = self._parts.counters
        while self._notifier:
            gauges = self._parts.status.gauges()
            self._notifier.send(
                f"STATUS={counters.hits} hits, {counters.compiles} compiles; "
                f"{gauges['building']} building, {gauges['queued']} queued",
            )
            if self._notifier.watchdog_seconds:
                self._notifier.send("WATCHDOG=1")
            await asyncio.sleep(min(self._notifier.watchdog_seconds / 3 or 5, 5))

    def _reload(self) -> None:
        self._notifier.send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            config = configs.in_force(self._arguments.config)
        except CompiledError as error:
            log.error("%s; keeping the old config", error)
            self._notifier.send(f"STATUS=keeping the old config: {one_line(str(error))}")
        else:
            for key in _FIXED_AT_START:
                if operator.attrgetter(key)(config) != operator.attrgetter(key)(self._config.now):
                    log.warning("the change of `%s` takes effect at the next start", key)
            self._config.replace(config)
            log.info("reloaded %s", config.path or "the defaults")
            if not (self._arguments.on_demand or self._server.draining):
                self._parts.background.start(self._parts.prewarmer.at_start())
        self._notifier.send("READY=1")

    def _interrupt(self) -> None:
        """The first signal drains, and a second cuts that short."""
        if self._draining:
            self._draining.cancel()
        self._stopping.set()

    async def _watch_idleness(self) -> None:
        server = self._server
        while True:
            limit: float | None = self._config.now.idle_exit
            if limit is None and self._arguments.on_demand:
                limit = _ON_DEMAND_IDLE_SECONDS
            await asyncio.sleep(min(limit or 60, 20) / 4)
            work = self._parts.flights, self._parts.background
            if server.requests(stops=False) or any(work):
                server.note_activity()
            elif not self._address.reachable():
                log.info("the socket was removed")
                break
            elif limit and time.monotonic() - server.last_active >= limit:
                log.info("idle for %g s", limit)
                break
        # With no step between, no request is turned away: its client finds the connection
        # closed, and starts the next daemon.
        self._let_go()
        server.hang_up()
        self._stopping.set()

    async def _watch_installation(self) -> None:
        while not await asyncio.to_thread(self._installation.has_changed):
            await asyncio.sleep(_LOOK_SECONDS)
        self._make_way(_INSTALLATION_CHANGED)

    def client_connected(self, peer: Peer) -> None:
        # The command that follows an upgrade may well come before the next regular look.
        if self._installation.was_replaced():
            self._make_way(_INSTALLATION_CHANGED)
        elif self._arguments.on_demand and inheritance.share_cpus(peer.pid):
            self._config.count_cpus()

    def client_needs_workers(self, peer: Peer) -> None:
        if self._is_replaceable_by(peer) and inheritance.is_freer(peer.pid):
            self._make_way("a client has looser limits, or a higher priority, than it inherited")

    def client_is_newer(self, peer: Peer) -> None:
        if self._is_replaceable_by(peer):
            self._make_way("a client speaks a newer protocol")

    def _is_replaceable_by(self, peer: Peer) -> bool:
        return self._arguments.on_demand and peer.uid == OWNER

    def _make_way(self, why: str) -> None:
        """Finishes what has begun and exits, while the next client starts a new daemon."""
        log.info("making way for a new daemon, since %s", why)
        self._let_go()
        for connection in list(self._server.connections):
            if not connection.open:
                connection.close()
        self._stopping.set()

    def _let_go(self) -> None:
        if not self._server.draining:
            self._address.release()
            self._server.stop_listening()

    async def _shut_down(self) -> None:
        self._let_go()
        self._draining = asyncio.create_task(self._drain())
        await asyncio.wait([self._draining], timeout=self._config.now.limits.drain_time)
        self._draining.cancel()
        for connection in list(self._server.connections):
            if connection.busy:
                connection.close()  # its client builds by itself
        await self._parts.close()
        log.info("stopped")
        self._stopped.set()
        if stops := self._server.requests(stops=True):
            await asyncio.wait(stops, timeout=1)
        self._server.hang_up()

    async def _drain(self) -> None:
        await self._parts.background.cancel()
        while requests := self._server.requests(stops=False):
            await asyncio.wait(requests)
        await self._parts.finish_work()
