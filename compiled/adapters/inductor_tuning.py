"""Shares the config that Inductor's autotuner has chosen for each kernel, without a lease.

A stored config is put into PyTorch's local cache just before PyTorch looks there.
"""

from __future__ import annotations

import functools
import json
import os
from typing import Any

from . import host, identity

_FORMAT = 1
_NAME = "best config"
_GPU_VARIABLE = "_COMPILED_INDUCTOR_GPU"


def _gpu() -> str | None:
    """A compile worker must not start CUDA, so it is told the GPU with each job."""
    import torch

    if not torch.cuda.is_initialized():
        return os.environ.get(_GPU_VARIABLE)
    model = identity.gpu_model(torch.cuda, torch.cuda.current_device())
    return json.dumps([model, identity.gpu_driver()])


@functools.cache
def tell_workers(daemon: host.Compiler) -> None:
    """Adds the GPU to the variables that PyTorch sends to a worker with each kernel."""
    from torch._inductor.compile_worker.subproc_pool import SubprocPool

    submit = SubprocPool.submit

    @functools.wraps(submit)
    def submit_with_gpu(self: Any, job: Any, *arguments: Any, **named: Any) -> Any:
        def with_gpu() -> Any:
            kernel, variables, *rest = arguments
            return kernel, variables | {_GPU_VARIABLE: _gpu() or ""}, *rest

        is_kernel = getattr(job, "__name__", "") == "_worker_compile_triton"
        return submit(self, job, *((is_kernel and daemon.attempt(with_gpu)) or arguments), **named)

    SubprocPool.submit = submit_with_gpu


def _key(cache: Any) -> object:
    """The name of the local file is a hash of PyTorch and of the kernel's text, with Triton's."""
    if getattr(cache, "is_shared", False) and cache.local_cache and (gpu := _gpu()):
        return _FORMAT, _NAME, os.path.basename(cache.local_cache[1]), cache.configs_hash, gpu
    return None


def _move_home(cache: Any) -> None:
    """A kernel from a stored graph names the cache folder of its maker, which may not be here."""
    from torch._inductor.runtime.runtime_utils import cache_dir

    if cache.local_cache and not os.access(os.path.dirname(cache.local_cache[1]), os.W_OK):
        local, path = cache.local_cache
        cache.local_cache = local, os.path.join(cache_dir(), *path.split("/")[-2:])


def _fetch(daemon: host.Compiler, cache: Any, settings: dict[str, Any]) -> None:
    # The mark is pickled with the kernel, so that it is still there when the config is saved.
    cache.is_shared = settings.get("autotune_remote_cache") is None
    _move_home(cache)
    if key := _key(cache):
        local, path = cache.local_cache
        if not os.path.exists(path) and (stored := daemon.read(key, _NAME)):
            local.put(path, json.loads(stored))


def _publish(daemon: host.Compiler, cache: Any) -> None:
    if key := _key(cache):
        local, path = cache.local_cache
        best = local.get(path)
        seconds = best.get("time_taken_ms", 0) / 1000
        daemon.write(key, json.dumps(best).encode(), _NAME, seconds=seconds, in_background=True)


def share(kind: Any, daemon: host.Compiler) -> None:
    read_best, save = kind.read_best, kind.save

    @functools.wraps(read_best)
    def read_from_both(self: Any, inductor_meta: Any, *arguments: Any, **named: Any) -> Any:
        daemon.attempt(lambda: _fetch(daemon, self, inductor_meta))
        return read_best(self, inductor_meta, *arguments, **named)

    @functools.wraps(save)  # Each kernel is pickled with this method, by its name.
    def save_to_both(self: Any, *arguments: Any, **named: Any) -> None:
        daemon.attempt(lambda: _move_home(self))
        save(self, *arguments, **named)
        daemon.attempt(lambda: _publish(daemon, self))

    kind.read_best, kind.save = read_from_both, save_to_both
