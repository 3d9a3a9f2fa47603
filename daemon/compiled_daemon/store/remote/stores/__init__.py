"""One module for each kind of server. Its `SCHEMES` says which urls it takes."""

from __future__ import annotations

import importlib
import pkgutil
from urllib.parse import urlsplit

from compiled.config.fleet import Remote
from compiled.errors import ConfigError
from compiled_daemon.store.remote.interface import Store


def connect(config: Remote) -> Store:
    """Returns the store for the config's url, without any I/O. Raises ConfigError."""
    scheme = urlsplit(config.url or "").scheme
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        if scheme in module.SCHEMES:
            store: Store = module.connect(config)
            return store
    raise ConfigError(f"no store takes a url that begins with {scheme}://")
