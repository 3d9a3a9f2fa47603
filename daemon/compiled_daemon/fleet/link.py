"""The connection to Redis: every call is bounded, and an outage is noticed once."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import re
import time
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from compiled.errors import ConfigError, UnavailableError
from compiled.fleet_config import Remote, Secured
from compiled_daemon.counters import Counters
from compiled_daemon.fleet.seal import read_secret
from compiled_daemon.logs import log
from compiled_daemon.tasks import Tasks

_RETRY_SECONDS = 1.0, 30.0  # at first, and at most when outages follow each other
MISSING_EXTRA = "it needs: pip install 'compiled-daemon[fleet]'"


def check_tls_files(config: Secured) -> None:
    for path in filter(None, (config.ca_file, config.cert_file, config.key_file)):
        read_secret(path)


class RefusedError(UnavailableError):
    """Redis answers, but not with a yes: it is full, a replica, or holds something else there."""


class Link:
    def __init__(self, config: Remote, counters: Counters) -> None:
        try:
            import redis
            from redis.asyncio.retry import Retry
            from redis.backoff import NoBackoff
        except ImportError:
            raise ConfigError(MISSING_EXTRA) from None
        assert config.url
        check_tls_files(config)
        url = urlsplit(config.url)
        self.name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        self.problem = ""
        self._pause, self._back = 0.0, -math.inf
        self._config = config
        self._counters = counters
        self._tasks = Tasks()
        self._refusal = redis.ResponseError
        files = {
            "ca_certs": config.ca_file,
            "certfile": config.cert_file,
            "keyfile": config.key_file,
        }
        options: dict[str, Any] = {f"ssl_{name}": path for name, path in files.items() if path}
        if config.password_file:
            options["password"] = os.fsdecode(read_secret(config.password_file))
        given = url.password, unquote(url.password or ""), options.get("password")
        self._secrets = [*filter(None, given), *parse_qs(url.query).get("password", ())]
        try:
            self._redis: Any = redis.asyncio.Redis.from_url(
                config.url,
                retry=Retry(NoBackoff(), 1),  # for a connection from before a restart
                socket_timeout=None,
                max_connections=1 << 14,
                protocol=2,
                **options,
            )
        except (ValueError, TypeError) as error:
            raise ConfigError(f"its `url` is wrong: {self._describe(error)}") from None

    async def call(self, *command: object, patience: float = 1) -> Any:
        """Raises UnavailableError; during an outage, at once."""
        if self.problem:
            raise UnavailableError(f"{self.name}: {self.problem}")
        try:
            return await self._send(command, patience)
        except self._refusal as error:
            raise RefusedError(f"{self.name} refuses: {self._describe(error)}") from None
        except Exception as error:
            if not self.problem:
                self.problem = self._describe(error)
                self._counters.remote_errors += 1
                log.warning("%s: %s; building locally until it is back", self.name, self.problem)
                self._tasks.start(self._reconnect())
            raise UnavailableError(f"{self.name}: {self.problem}") from None

    async def _send(self, command: tuple[object, ...], patience: float = 1) -> Any:
        # A task of its own, since to cancel a call can take as long as closing its connection.
        task = asyncio.create_task(self._redis.execute_command(*command))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        try:
            async with asyncio.timeout(self._config.timeout * patience):
                return await asyncio.shield(task)
        finally:
            task.cancel()

    async def _reconnect(self) -> None:
        least, most = _RETRY_SECONDS
        self._pause = min(2 * self._pause, most) if time.monotonic() - self._back < most else least
        # GETEX counts as a write, and a server can stall just those.
        probe = "GET" if self._config.read_only else "GETEX", f"{self._config.prefix}:"
        while True:
            await asyncio.sleep(self._pause)
            with contextlib.suppress(Exception):
                with contextlib.suppress(self._refusal):
                    await self._send(probe)
                break
        self.problem, self._back = "", time.monotonic()
        log.info("%s is back", self.name)

    def _describe(self, error: Exception) -> str:
        text = str(error).rstrip(".") or type(error).__name__
        if isinstance(error, TimeoutError):
            text = f"no answer within {self._config.timeout:g} s"
        return (
            re.sub("|".join(map(re.escape, self._secrets)), "***", text) if self._secrets else text
        )

    async def close(self) -> None:
        await self._tasks.cancel()
        with contextlib.suppress(Exception):
            await asyncio.wait_for(self._redis.aclose(), self._config.timeout)
