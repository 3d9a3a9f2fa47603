"""S3, and servers that speak its protocol, as a store."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from compiled.config.fleet import Remote, is_endpoint
from compiled.errors import ConfigError
from compiled_daemon.base.logs import log
from compiled_daemon.base.secrets import read_secret
from compiled_daemon.store.remote.interface import RefusedError, Store
from compiled_daemon.store.remote.objects import Found, ObjectStore, path_of, top_folder

SCHEMES = ("s3",)
_ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_SECRETS = re.compile(r"AWS_\w*(?:KEY|KEY_ID|TOKEN|KEY_BASE64)")


def _cleaned_secrets() -> list[str]:
    """The client reads these variables itself, and panics at a line break that a file left."""
    names = [name for name in os.environ if _SECRETS.fullmatch(name)]
    for name in names:
        value = os.environ[name] = os.environ[name].strip()
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"{name} holds a character that no key has")
    return [os.environ[name] for name in names if os.environ[name]]


class S3(ObjectStore):
    def __init__(self, config: Remote) -> None:
        try:
            import obstore
        except ImportError:
            raise ConfigError("it needs: pip install 'compiled-daemon[s3]'") from None
        super().__init__(config)
        self.name = config.url or ""
        self.secrets = _cleaned_secrets()
        self._errors = obstore.exceptions
        endpoint = config.endpoint or next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        if endpoint and not is_endpoint(endpoint):
            raise ConfigError("the endpoint in AWS_ENDPOINT_URL must be like https://host:9000")
        client: Any = {"allow_http": endpoint.startswith("http://")}
        if config.ca_file:
            client["root_certificate"] = read_secret(config.ca_file)
        chosen = {"endpoint": config.endpoint, "region": config.region}
        given: Any = {name: value for name, value in chosen.items() if value}
        if config.endpoint:
            for name in _ENDPOINTS:  # The client would let these win.
                os.environ.pop(name, None)
        # S3 asks to slow down with a status 503. The client then tries again, after random pauses.
        pauses: Any = {
            "init_backoff": timedelta(seconds=0.05),
            "max_backoff": timedelta(seconds=0.5),
            "base": 2,
        }
        try:
            self._bucket: Any = obstore.store.S3Store.from_url(
                self.name,
                disable_bulk_delete=True,  # Not every server has it.
                client_options=client,
                retry_config={
                    "max_retries": 4,
                    "backoff": pauses,
                    "retry_timeout": timedelta(seconds=config.timeout),
                },
                **given,
            )
        except (self._errors.BaseError, ValueError) as error:
            raise ConfigError(f"its settings for S3 are wrong: {self.describe(error)}") from None

    def describe(self, error: Exception) -> str:
        """The client quotes the whole answer, which may quote the request's headers."""
        text = str(error).partition("\n\nDebug source")[0]
        said = re.search(r"<Code>(\w+)</Code>(?:<Message>([^<]*))?", text)
        return super().describe(Exception(f"{said[1]}: {said[2] or ''}" if said else text[:400]))

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            denied = self._errors.PermissionDeniedError, self._errors.UnauthenticatedError
            # A write finds nothing only if the bucket is missing.
            if isinstance(error, (*denied, FileNotFoundError)) or "NoSuchBucket" in str(error):
                raise RefusedError(self.describe(error)) from None
            raise

    async def ping(self) -> None:
        """Unlike a HEAD, a GET says why it fails."""
        await self.get(f"{top_folder(self.config.prefix)}/ping")

    async def read(self, key: str, *, renew: bool) -> bytes | None:
        found = await self.get(path_of(key))
        return found.content if found else None

    async def get(self, path: str) -> Found | None:
        with self._refusals():
            try:
                answer = await self._bucket.get_async(path)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None
            version = answer.meta["e_tag"] or ""
            return Found(bytes(await answer.bytes_async()), version)

    async def has(self, path: str) -> bool:
        with self._refusals(), contextlib.suppress(FileNotFoundError):
            return bool(await self._bucket.head_async(path))
        return False

    async def put(self, path: str, content: bytes) -> None:
        with self._refusals():
            await self._bucket.put_async(path, content, use_multipart=False)

    async def put_if(self, path: str, content: bytes, old: Found | None) -> bool:
        """A lost race is a status 412, or 409 if the writes overlap, or 404 after a delete."""
        lost = self._errors.AlreadyExistsError, self._errors.PreconditionError
        with self._refusals():
            try:
                await self._bucket.put_async(
                    path, content, mode={"e_tag": old.version} if old else "create"
                )
            except lost:
                return False
            except (self._errors.BaseError, NotImplementedError) as error:
                if not (
                    isinstance(error, NotImplementedError)
                    or re.search("Not ?Implemented", str(error))
                ):
                    raise
                if self.has_conditions:
                    log.warning("%s has no conditional writes, so nodes take no leases", self.name)
                self.has_conditions = False
                return False
        return True

    async def delete(self, path: str) -> None:
        with self._refusals(), contextlib.suppress(FileNotFoundError):
            await self._bucket.delete_async(path)


def connect(config: Remote) -> Store:
    return S3(config)
