"""Shares what Triton's back end makes of a kernel between processes.

Triton's front end always runs, and its IR is the heart of the key. The stages after it are replaced
by ones that return stored results. Triton itself then writes those to its cache, through whichever
manager the application has chosen.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import host, triton_compiler, triton_constants, triton_tuning

Stage = Callable[[Any, dict[str, Any]], Any]

TITLE = "Triton"
WAITS_FOR = "triton.compiler.compiler"
VERSIONS = (3, 6), (3, 9)
_FORMAT = 1
# Inductor names a kernel's file, its folder and its module after a hash of the file's text.
_GENERATED = re.compile(r'"([^"\n]*/([a-z2-7]{2})/(c\2[a-z2-7]{49})\.py)"(?=:\d+:\d+)')
_GENERATED_MODULE = "torch._inductor.runtime.compile_tasks."
_preparing = threading.Lock()


def _without_generated_names(text: str) -> str:
    """Takes the names of Inductor's files out of the IR, since they differ from GPU to GPU.

    They reach only line tables and internal symbols, except that a failed assertion prints its own.
    """
    if "tt.assert" in text:
        return text
    for number, (path, _, name) in enumerate(dict.fromkeys(_GENERATED.findall(text))):
        text = re.sub(rf'"{re.escape(path)}"(?=:\d+:\d+)', f"<generated {number}>", text)
        text = re.sub(rf'(@"?){re.escape(_GENERATED_MODULE + name)}', rf"\1<{number}>", text)
    return text


def _keys(backend: Any, stages: list[str], text: str, metadata: dict[str, Any]) -> list[Any]:
    """Returns the key, and then each other one under which an earlier release stored the kernel.

    `metadata` has the target, the options and the variables that Triton's own key covers.
    """
    from triton.runtime.cache import triton_key

    version, tools = triton_compiler.tools(backend)
    linked = dict(metadata.get("extern_libs") or ())
    libraries = dict(zip(linked, host.digests(linked.values()), strict=True))
    settings = metadata | {"hash": None, "extern_libs": libraries}
    variables, knobs = triton_compiler.variables(), triton_compiler.chosen_knobs()
    forms = (
        (version, variables, _without_generated_names(text)),
        (backend.hash(), variables, text),
        (backend.hash(), triton_compiler.namesakes(), text),
    )
    keys = (
        (_FORMAT, (triton_key(), noted, tools), settings, steering, knobs, stages, code)
        for noted, steering, code in forms
    )
    # The target and some options are dataclasses, whose text says all of them.
    texts = (json.dumps(each, sort_keys=True, default=repr) for each in keys)
    return [json.loads(each) for each in dict.fromkeys(texts)]


def _obtain(
    daemon: host.Compiler, keys: list[Any], make: Callable[[], bytes], labels: tuple[str, str]
) -> bytes | None:
    """A request holds one former key. A second, which is rare, is tried before a compile."""
    key, former, oldest = (*keys, None, None)[:3]

    def read_or_make() -> bytes:
        return (oldest and daemon.read(oldest, *labels)) or make()

    return daemon.get_or_make(key, read_or_make, *labels, former)


def _run(stages: dict[str, Stage], module: Any, metadata: dict[str, Any]) -> bytes:
    """Returns a line of JSON that describes the stages' results, and then those results."""
    before = {name: repr(value) for name, value in metadata.items()}
    results: list[tuple[str, bool, bytes]] = []
    for name, stage in stages.items():
        module = stage(module, metadata)
        is_text = not isinstance(module, bytes)  # The next stage changes an IR module in place.
        results.append((name, is_text, str(module).encode() if is_text else module))
    added = {name: value for name, value in metadata.items() if before.get(name) != repr(value)}
    sizes = [(name, is_text, len(content)) for name, is_text, content in results]
    head = json.dumps([added, sizes], default=vars).encode()
    return b"".join((head, b"\n", *(content for *_, content in results)))


def _unpack(packed: bytes, metadata: dict[str, Any]) -> Iterator[tuple[str, str | bytes]]:
    head, _, rest = packed.partition(b"\n")
    added, sizes = json.loads(head)
    metadata.update(added)
    for name, is_text, size in sizes:
        yield name, rest[:size].decode() if is_text else rest[:size]
        rest = rest[size:]


def _share(daemon: host.Compiler, backend: Any, stages: dict[str, Stage], options: Any) -> None:
    """Replaces the stages. The first that Triton calls gets the results of all that remain."""
    if found := triton_compiler.obstacle(backend, options):
        daemon.report(*found)
        return
    real, results = dict(stages), dict[str, Any]()

    def stage(name: str, module: Any, metadata: dict[str, Any]) -> Any:
        if not results:
            remaining = dict(list(real.items())[list(real).index(name) :])
            text, make = str(module), functools.partial(_run, remaining, module, metadata)
            if keys := daemon.attempt(lambda: _keys(backend, list(remaining), text, metadata)):
                kernel = text.partition("tt.func public @")[2].partition("(")[0]
                packed = _obtain(daemon, keys, make, (kernel, str(options.arch)))
            else:
                packed = make()
            assert packed
            results.update(_unpack(packed, metadata))
        return results[name]

    stages.update({name: functools.partial(stage, name) for name in real})


def _can_add_to_cache() -> bool:
    """Triton raises if it cannot make a new key's folder. Another manager might do so too."""
    from triton import knobs

    folder = knobs.cache.dir
    is_writable = os.access(folder, os.W_OK) or not os.path.exists(folder)
    return is_writable and not knobs.cache.manager_class


def adapt(compiler: Any, daemon: host.Compiler) -> None:
    make_backend, get_cache_key = compiler.make_backend, compiler.get_cache_key

    @functools.cache
    def prepare(kind: Any) -> None:
        add_stages = kind.add_stages

        def add_shared_stages(
            self: Any, stages: dict[str, Stage], options: Any, *rest: Any
        ) -> None:
            add_stages(self, stages, options, *rest)
            _share(daemon, self, stages, options)

        kind.add_stages, kind.stages_before_sharing = add_shared_stages, add_stages

    @functools.wraps(make_backend)
    def make_prepared_backend(*arguments: Any, **named: Any) -> Any:
        backend = make_backend(*arguments, **named)
        with _preparing:
            prepare(backend.__class__)
        return backend

    def get_wider_key(source: Any, *arguments: Any, **named: Any) -> Any:
        key = get_cache_key(source, *arguments, **named)
        with contextlib.suppress(Exception):
            kernels = source.fn, *source.constants.values()
            missing = "".join(
                value
                for each in kernels
                for value in triton_constants.missing_from_key(
                    each, set(), is_called=each is not source.fn
                )
            )
            if missing and _can_add_to_cache():
                return key + missing
        return key

    compiler.make_backend, compiler.get_cache_key = make_prepared_backend, get_wider_key
    triton_tuning.share(sys.modules["triton.runtime.autotuner"].Autotuner, daemon)
