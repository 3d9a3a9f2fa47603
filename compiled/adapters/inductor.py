"""Shares the graphs of `torch.compile`.

PyTorch keeps a graph in two caches. AOTAutograd's entry saves the tracing, and refers to FX
entries, which hold Inductor's code and kernels for the forward and the backward pass. We stand
where the remote caches do, behind a miss of the local ones, but leave their switches alone, since
those are in PyTorch's keys and in each kernel's text. Compiles can run collectives, so nothing here
takes a lease.
"""

from __future__ import annotations

import dataclasses
import functools
import marshal
import pickle
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import host, inductor_key, inductor_tuning
from .inductor_key import Graph, Key

# A stored value is a list of variants, newest first, with different guards on dynamic shapes.
# Each has PyTorch's pickle, and our key for each of PyTorch's FX keys that this refers to.
Variant = tuple[bytes, dict[str, str]]
Found = tuple[Any, Any, dict[str, str]]  # the result of a lookup: an entry, its pickle, a status
Holds = Callable[[str | None], bool]  # says whether an entry's guards hold

TITLE = "PyTorch"
WAITS_FOR = "torch._inductor.codecache"
VERSIONS = (2, 10), (2, 16)
_MOST_VARIANTS = 8
_CPP_KERNEL = b"async_compile.cpp"


@dataclasses.dataclass(frozen=True)
class _Miss:
    """A graph that PyTorch is compiling. With a backward pass, it is saved only much later."""

    key: Key | None  # None if it is left alone
    stored: list[Variant]
    began: float
    first_lowering: int  # an index of `_FxCache.lowerings`


class _Cache:
    """Stands behind one of PyTorch's two caches."""

    def __init__(self, daemon: host.Compiler, cache: Any, hasher: str) -> None:
        """`hasher` names the function in the cache's module that makes PyTorch's key."""
        self._daemon = daemon
        self._title = cache.__name__.removesuffix("Cache")
        self._save_locally = cache._write_to_local_cache
        self._latest = threading.local()  # what a thread has hashed, and will look up next
        self._misses: dict[str, list[_Miss]] = {}
        module, is_fx = sys.modules[cache.__module__], isinstance(self, _FxCache)
        hash_graph, find_locally = getattr(module, hasher), cache.find_guarded_entry

        @functools.wraps(hash_graph)
        def hash_and_note(graph: Any, inputs: Any, config: Any, *rest: Any, **named: Any) -> Any:
            daemon.attempt(lambda: inductor_tuning.tell_workers(daemon))
            daemon.attempt(inductor_key.start_hashing)
            try:
                result = hash_graph(graph, inputs, config, *rest, **named)
            except Exception as error:
                daemon.report("inductor-uncacheable", f"PyTorch does not cache a graph: {error}")
                raise
            self._latest.graph = Graph(result[0], graph, inputs, None if is_fx else config)
            return result

        def find(key: str, local: bool, remote: Any, evaluate: Any, hints: Any) -> Any:
            found = find_locally(key, local, remote, evaluate, hints)
            graph = vars(self._latest).pop("graph", None)
            graph = graph if graph and graph.own_key == key else None

            def holds(guards: str | None) -> bool:
                return not guards or bool(evaluate(guards, hints))

            return (local and daemon.attempt(lambda: self._find(key, graph, found, holds))) or found

        def save(key: str, content: bytes) -> None:
            self._save_locally(key, content)
            daemon.attempt(lambda: self._save(key, content))

        setattr(module, hasher, hash_and_note)
        cache.find_guarded_entry = staticmethod(find)
        cache._write_to_local_cache = staticmethod(save)

    def _find(self, own_key: str, graph: Graph | None, found: Found, holds: Holds) -> Found | None:
        """Returns a stored entry, if the local cache has `found` none."""
        raise NotImplementedError

    def _references(self, own_key: str, miss: _Miss, content: bytes) -> dict[str, str] | None:
        """Returns our keys for the FX entries that a new entry needs, or None to keep it local."""
        raise NotImplementedError

    def read(self, own_key: str, digest: str) -> list[Variant]:
        value = self._daemon.read(digest, f"{self._title} {own_key[:8]}")
        return marshal.loads(value) if value else []

    def _choose(self, stored: list[Variant], holds: Holds) -> tuple[Any, Variant] | None:
        """Returns the first entry that loads and whose guards hold, with its variant."""
        for variant in stored:
            try:
                entry = pickle.loads(variant[0])
            except Exception as error:
                self._daemon.report("inductor-unloadable", f"a graph is compiled again: {error!r}")
            else:
                if holds(entry.guards_expr):
                    return entry, variant
        return None

    def _adopt(self, own_key: str, entry: Any, variant: Variant) -> Found:
        """Leaves the local cache as a compile would have."""
        self._save_locally(own_key, variant[0])
        return entry, variant[0], {"cache_status_detailed": "hit"}

    def _save(self, own_key: str, content: bytes) -> None:
        if not (misses := self._misses.get(own_key)):
            return
        miss = misses.pop()
        if any(each.key != miss.key for each in misses):
            # PyTorch has one key for several compiles under way, and any of them may be this one.
            misses[:] = [dataclasses.replace(each, key=None) for each in misses]
        elif miss.key and (references := self._references(own_key, miss, content)) is not None:
            value = marshal.dumps([(content, references), *miss.stored][:_MOST_VARIANTS])
            # The FX entries have the time of their own compiles.
            seconds = 0 if references else time.monotonic() - miss.began
            name = f"{self._title} {own_key[:8]}"
            self._daemon.write(miss.key.digest, value, name, seconds=seconds, in_background=True)


class _FxCache(_Cache):
    def __init__(self, daemon: host.Compiler, cache: Any) -> None:
        super().__init__(daemon, cache, "compiled_fx_graph_hash")
        self.lowerings: list[tuple[str, Key | None]] = []  # PyTorch's key and ours, for each lookup
        self.notes_local_hits = False  # An entry of AOTAutograd may refer to those too.
        self.with_cpp: set[str] = set()  # PyTorch's keys of the entries that have code for the CPU

    def fetch(self, references: dict[str, str]) -> bool:
        """Gets the entries that PyTorch will ask for next. Returns whether all are there."""
        with ThreadPoolExecutor() as threads:
            stored = list(threads.map(self.read, references, references.values()))
        self._latest.fetched = dict(zip(references, stored, strict=True)) if all(stored) else {}
        return all(stored)

    def _find(self, own_key: str, graph: Graph | None, found: Found, holds: Holds) -> Found | None:
        key, is_local_hit = None, found[0] is not None
        # PyTorch hashes no graph when it follows a reference.
        stored = vars(self._latest).get("fetched", {}).pop(own_key, []) if not graph else []
        if graph and (self.notes_local_hits or not is_local_hit):
            key = self._daemon.attempt(lambda: inductor_key.of(graph))
            self.lowerings.append((own_key, key))
        if key and not is_local_hit:
            stored = self.read(own_key, key.digest)
        if not is_local_hit and (chosen := self._choose(stored, holds)):
            found = self._adopt(own_key, *chosen)
        if found[0] is not None and self.notes_local_hits:
            self._note_code(own_key, found[1])
        elif found[0] is None and graph:
            self._misses.setdefault(own_key, []).append(_Miss(key, stored, time.monotonic(), 0))
        return found

    def _note_code(self, own_key: str, content: bytes) -> None:
        if _CPP_KERNEL in content:
            self.with_cpp.add(own_key)

    def _references(self, own_key: str, miss: _Miss, content: bytes) -> dict[str, str]:
        self._note_code(own_key, content)
        return {}


class _AutogradCache(_Cache):
    def __init__(self, daemon: host.Compiler, cache: Any, fx: _FxCache) -> None:
        super().__init__(daemon, cache, "autograd_cache_key")
        self._fx = fx

    def _find(self, own_key: str, graph: Graph | None, found: Found, holds: Holds) -> Found | None:
        if found[0] is not None or not graph:
            return None
        key = self._daemon.attempt(lambda: inductor_key.of(graph))
        stored = self.read(own_key, key.digest) if key else []
        if (chosen := self._choose(stored, holds)) and self._fx.fetch(chosen[1][1]):
            return self._adopt(own_key, *chosen)
        self._fx.notes_local_hits |= bool(key)
        miss = _Miss(key, stored, time.monotonic(), len(self._fx.lowerings))
        self._misses.setdefault(own_key, []).append(miss)
        return None

    def _references(self, own_key: str, miss: _Miss, content: bytes) -> dict[str, str] | None:
        used = {x for x in self._fx.lowerings[miss.first_lowering :] if x[0].encode() in content}
        references = {name: key.digest for name, key in used if key}
        # A graph of the GPU's tensors can gain code for the CPU as it is traced.
        is_covered = (miss.key and miss.key.covers_cpu) or self._fx.with_cpp.isdisjoint(references)
        return references if is_covered and 0 < len(references) == len(used) else None


def adapt(codecache: Any, daemon: host.Compiler) -> None:
    fx = _FxCache(daemon, codecache.FxGraphCache)

    def on_subclass(cache: Any) -> None:
        """AOTAutograd's cache is defined later, in a module that compile workers never import."""
        if cache.__name__ == "AOTAutogradCache":
            daemon.attempt(lambda: _AutogradCache(daemon, cache, fx))

    codecache.GuardedCache.__init_subclass__ = classmethod(on_subclass)
    inductor_tuning.share(codecache.autotune_cache.AutotuneCache, daemon)
