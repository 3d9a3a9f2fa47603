"""What every adapter needs: its start, values from the daemon, reports, and the identity of files.

This runs in the application's Python. So it uses only the standard library of Python 3.10, and
reaches the daemon through the layer. docs/contributing.md shows how to write an adapter.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

_GET_OR_MAKE, _ONLY_READ, _ONLY_WRITE = range(3)  # as in layer/common/claim.h
_DIGEST_SIZE = 32
_digests: dict[tuple[object, ...], str] = {}


class UnservedError(Exception):
    """An adapter raises this for what it leaves to its library."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


@functools.cache
def _layer() -> ctypes.CDLL:
    layer, pointer = ctypes.CDLL(None), ctypes.c_void_p
    layer.compiled_claim.restype = pointer
    layer.compiled_wait.argtypes = pointer, pointer, pointer
    layer.compiled_finish.argtypes = pointer, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_double
    return layer


def _digest_of(key: object) -> bytes:
    """Raises TypeError for what JSON cannot hold, or would write as it writes another key."""
    pending = [key]
    for each in pending:
        if isinstance(each, dict) and not all(isinstance(name, str) for name in each):
            raise TypeError("a key holds a dict whose keys are not text")
        if isinstance(each, dict | list | tuple):
            pending += each.values() if isinstance(each, dict) else each
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).digest()


class Compiler:
    """An adapter's way to the daemon. A key is anything that JSON can hold."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._writers: dict[str, Any] = {}  # the latest thread that writes each key

    def report(self, reason: str, detail: str) -> None:
        """Counts a build that is left to the library, and keeps `detail` for `compiled why`."""
        texts = (each.encode(errors="replace") for each in (self._name, reason, detail))
        _layer().compiled_report(*texts)

    def attempt(self, work: Callable[[], Any]) -> Any:
        """Returns the result of work of our own, or reports its error and returns None."""
        try:
            return work()
        except UnservedError as error:
            self.report(error.reason, str(error))
        except Exception as error:
            self.report(f"{self._name}-error", f"the adapter for {self._name} failed: {error!r}")
        return None

    def get_or_make(
        self,
        key: object,
        make: Callable[[], bytes | None],
        name: str = "",
        device: str = "",
        former_key: object = None,
        *,
        in_background: bool = False,
    ) -> bytes | None:
        """Returns the stored value, or else what `make` returns, for which others wait.

        With `in_background`, the caller goes on while a new value is stored and uploaded.
        """
        claim, made = self._claim(_GET_OR_MAKE, key, name, device, former_key), None
        try:
            if (found := _await(claim)) is not None:
                return found
            made = make()
            return made
        finally:
            value = made if isinstance(made, bytes) else None
            finish = functools.partial(_layer().compiled_finish, claim, value, len(value or b""), 0)
            if not (in_background and value and start_thread(finish)):
                finish()

    def read(self, key: object, name: str = "", device: str = "") -> bytes | None:
        """Returns the stored value, if there is one. It waits for no other process."""
        self._await_writer(key)
        claim = self._claim(_ONLY_READ, key, name, device)
        try:
            return _await(claim)
        finally:
            _layer().compiled_finish(claim, None, 0, 0)

    def write(
        self,
        key: object,
        value: bytes,
        name: str = "",
        device: str = "",
        seconds: float = 0,
        *,
        in_background: bool = False,
    ) -> None:
        """Stores the value, in place of any that the key had."""

        def store() -> None:
            claim = self._claim(_ONLY_WRITE, key, name, device)
            _layer().compiled_finish(claim, value, len(value), seconds)

        self._await_writer(key)
        if in_background and (thread := start_thread(store)):
            self._writers[repr(key)] = thread
        else:
            store()

    def _await_writer(self, key: object) -> None:
        """Keeps this process's reads and writes of one key in their order."""
        if thread := self._writers.pop(repr(key), None):
            thread.join()

    def _claim(self, kind: int, key: object, name: str, device: str, former: object = None) -> int:
        """Returns 0 for a key that cannot be used. The layer then does nothing with the claim."""
        labels = (each[:200].encode(errors="replace") for each in (self._name, name, device))
        keys = self.attempt(
            lambda: (_digest_of(key), None if former is None else _digest_of(former))
        )
        return int((keys and _layer().compiled_claim(kind, *keys, *labels)) or 0)


def start_thread(work: Callable[[], object], *, may_be_cut_off: bool = False) -> Any:
    """Returns the thread, or None if none can be started. Python's exit usually waits for it."""
    import threading

    thread = threading.Thread(target=work, name="compiled", daemon=may_be_cut_off)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def _await(claim: int) -> bytes | None:
    found, size = ctypes.c_void_p(), ctypes.c_size_t()
    while _layer().compiled_wait(claim, ctypes.byref(found), ctypes.byref(size)):
        pass  # Python runs its signal handlers here.
    return (ctypes.c_char * size.value).from_address(found.value).raw if found.value else None


def digests(paths: Iterable[str]) -> list[str]:
    """Returns the SHA-256 of each file. The daemon remembers them for the next process."""
    statuses = [(os.path.abspath(path), os.stat(path)) for path in paths]
    stamps = [(p, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p, s in statuses]
    if new := [each for each in dict.fromkeys(stamps) if each not in _digests]:
        names = (ctypes.c_char_p * len(new))(*(os.fsencode(each[0]) for each in new))
        answers = (ctypes.c_ubyte * _DIGEST_SIZE * len(new))()
        _layer().compiled_identify(len(new), names, answers)
        for stamp, answer in zip(new, map(bytes, answers), strict=True):
            _digests[stamp] = answer.hex() if any(answer) else _hashed(stamp[0])
    return [_digests[each] for each in stamps]


def _hashed(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def watch(hook: Any, name: str, path: object, target: object) -> Any:
    """Returns the module's usual spec, with a loader that starts its adapter afterwards."""
    others = (each for each in sys.meta_path if each is not hook and hasattr(each, "find_spec"))
    adapter = hook.awaited.pop(name)  # Another hook may in turn ask all finders.
    try:
        specs = (each.find_spec(name, path, target) for each in others)  # type: ignore[arg-type]
        spec: Any = next(filter(None, specs), None)
    finally:
        hook.awaited[name] = adapter
    if spec and hasattr(spec.loader, "exec_module"):
        spec.loader = _Loader(spec.loader, adapter)
    return spec


class _Loader:
    def __init__(self, real: Any, adapter: str) -> None:
        self._real = real
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        if not self._adapter:
            _layer().compiled_note_unserved(module.__name__.encode())
        elif not _layer().compiled_is_left_alone(self._adapter.encode()):
            compiler = Compiler(self._adapter)
            compiler.attempt(lambda: _start(self._adapter, module, compiler))


def _start(name: str, module: Any, compiler: Compiler) -> None:
    known_adapter(name).adapt(module, compiler)


def known_adapter(name: str) -> Any:
    """Returns the adapter, or raises UnservedError if it does not know its package's version."""
    adapter = importlib.import_module(f".{name}", __package__)
    package = sys.modules[adapter.WAITS_FOR.partition(".")[0]]
    version = str(getattr(package, "__version__", "of an unknown version"))
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    oldest, newest = adapter.VERSIONS
    if not (oldest <= numbers and numbers[: len(newest)] <= newest):
        known = " to ".join(".".join(map(str, each)) for each in adapter.VERSIONS)
        title = getattr(adapter, "TITLE", package.__name__)
        text = f"{title} {version} is left alone; {known} are served"
        raise UnservedError(f"{name}-version", text)
    return adapter
