"""Redis and Valkey as a store."""

from __future__ import annotations

import hashlib
import os
import ssl
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qs, parse_qsl, unquote, urlencode, urlsplit

from compiled.config.fleet import MISSING_EXTRA, Remote
from compiled.errors import ConfigError
from compiled_daemon.base.secrets import check_tls_files, read_secret
from compiled_daemon.store.remote.interface import RefusedError, Store

SCHEMES = ("redis", "rediss", "unix")

# Answers with the holder, or with nothing if the entry has come meanwhile.
_CLAIM = """
if ARGV[3] == 'new' and redis.call('exists', KEYS[2]) == 1 then return false end
redis.call('set', KEYS[1], ARGV[1], 'nx', 'px', ARGV[2])
return redis.call('get', KEYS[1])
"""
# Only for its holder: a new value and lifetime, or with no value, its end.
_CHANGE = """
if redis.call('get', KEYS[1]) ~= ARGV[1] then return 0 end
if ARGV[3] == '' then return redis.call('del', KEYS[1]) end
return redis.call('set', KEYS[1], ARGV[3], 'px', ARGV[2])
"""


# Triples of a field, the SHA-1 of the value that it must still have, and its new value.
_SWAP = """
local stale = 0
for i = 1, #ARGV, 3 do
  if redis.sha1hex(redis.call('hget', KEYS[1], ARGV[i]) or '') == ARGV[i + 1] then
    redis.call('hset', KEYS[1], ARGV[i], ARGV[i + 2])
  else stale = stale + 1 end
end
return stale
"""


class Redis(Store):
    def __init__(self, config: Remote) -> None:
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
        self._config = config
        self._refusal, self._denial = redis.ResponseError, redis.AuthenticationError
        self._expiry = ("PX", _milliseconds(config.expiry)) if config.expiry else ()
        # To tell the server the library's name would cost each new connection a round trip.
        names = ["driver_info"] if hasattr(redis, "DriverInfo") else ["lib_name", "lib_version"]
        options: dict[str, Any] = dict.fromkeys(names)
        if config.password_file:
            options["password"] = os.fsdecode(read_secret(config.password_file))
        query = parse_qsl(url.query)
        plain = urlencode([item for item in query if not item[0].startswith("ssl_")])
        if tls := url.scheme == "rediss":
            options["connection_class"] = _connection_with(_tls_context(config, dict(query)))
        given = url.password, unquote(url.password or ""), options.get("password")
        self.secrets = [*filter(None, given), *parse_qs(url.query).get("password", ())]
        try:
            self._redis: Any = redis.asyncio.Redis.from_url(
                url._replace(scheme="redis", query=plain).geturl() if tls else config.url,
                retry=Retry(NoBackoff(), 1),  # A connection may be from before a restart.
                socket_timeout=None,
                max_connections=1 << 14,
                protocol=2,
                **options,
            )
        except (ValueError, TypeError) as error:
            raise ConfigError(f"its `url` is wrong: {self.describe(error)}") from None

    def describe(self, error: Exception) -> str:
        text = super().describe(error)
        return f"wrong or missing password: {text}" if isinstance(error, self._denial) else text

    async def _call(self, *command: object) -> Any:
        try:
            return await self._redis.execute_command(*command)
        except self._refusal as error:
            raise RefusedError(str(error)) from None

    async def ping(self) -> None:
        # GETEX counts as a write, and a server can stall just those.
        await self._call("GET" if self._config.read_only else "GETEX", f"{self._config.prefix}:")

    async def read(self, key: str, *, renew: bool) -> bytes | None:
        try:
            value: bytes | None = await self._call(*self._reading(key, renew))
        except RefusedError as error:
            if "WRONGTYPE" not in error.message:
                raise
            return b""  # Something else lies there, which no seal will pass.
        return value

    async def read_many(self, keys: Sequence[str], *, renew: bool) -> Sequence[bytes | None]:
        """They share one connection, since a server has a limit on those."""
        batch = self._redis.pipeline(transaction=False)
        for key in keys:
            batch.execute_command(*self._reading(key, renew))
        values = await batch.execute(raise_on_error=False)
        return [each if isinstance(each, bytes) else None for each in values]

    def _reading(self, key: str, renew: bool) -> tuple[object, ...]:
        return ("GETEX", key, *self._expiry) if renew else ("GET", key)

    async def exists(self, key: str) -> bool:
        return bool(await self._call("EXISTS", key))

    async def write(self, key: str, value: bytes) -> None:
        await self._call("SET", key, value, *self._expiry)

    async def claim(self, lease: str, token: bytes, *, unless: str | None) -> bytes | None:
        arguments = token, _milliseconds(self._config.lease), "new" if unless else "replace"
        holder: bytes | None = await self._call(
            "EVAL", _CLAIM, 2, lease, unless or lease, *arguments
        )
        return holder

    async def change_lease(self, lease: str, token: bytes, value: bytes) -> None:
        await self._call("EVAL", _CHANGE, 1, lease, token, _milliseconds(self._config.lease), value)

    async def holders(self, leases: Sequence[str]) -> Sequence[bytes | None]:
        return list(await self._call("MGET", *leases))

    async def read_table(self, key: str) -> dict[str, bytes]:
        fields = await self._call("HGETALL", key)
        return {name.decode(errors="replace"): value for name, value in fields.items()}

    async def swap(self, key: str, changes: Mapping[str, tuple[bytes, bytes]]) -> bool:
        triples: list[str | bytes] = []
        for name, (old, new) in changes.items():
            triples += name, hashlib.sha1(old).hexdigest(), new
        return not await self._call("EVAL", _SWAP, 1, key, *triples)

    async def close(self) -> None:
        await self._redis.aclose()


def _tls_context(config: Remote, query: Mapping[str, str]) -> ssl.SSLContext:
    """redis-py's own trusts the system's authorities too, and before 6.0 checks no host name."""
    demands = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
    if (demand := demands.get(query.get("ssl_cert_reqs", "required"))) is None:
        raise ConfigError(f"`ssl_cert_reqs` in its `url` must be one of {', '.join(demands)}")
    try:
        context = ssl.create_default_context(cafile=query.get("ssl_ca_certs") or config.ca_file)
        if certificate := query.get("ssl_certfile") or config.cert_file:
            context.load_cert_chain(certificate, query.get("ssl_keyfile") or config.key_file, "")
    except OSError as error:
        raise ConfigError(f"cannot use its TLS files: {error}") from None
    checks_name = query.get("ssl_check_hostname", "").lower() not in ("0", "f", "false", "n", "no")
    context.check_hostname = checks_name and demand != ssl.CERT_NONE
    context.verify_mode = demand
    return context


def _connection_with(context: ssl.SSLContext) -> type:
    from redis.asyncio import Connection

    class Secured(Connection):
        def _connection_arguments(self) -> Mapping[str, Any]:
            return {**super()._connection_arguments(), "ssl": context}

    return Secured


def connect(config: Remote) -> Store:
    return Redis(config)


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
