"""Shares the timings of Triton's autotuner, where the application lets Triton cache them.

Tuning may involve other ranks, so it takes no lease: each process that finds no timings measures.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from . import host, identity, triton_compiler, triton_constants

_FORMAT = 1


def _key(tuner: Any, tuned_for: object, configs: list[Any], measure: Any) -> tuple[object, str]:
    """Returns the key and the GPU's name.

    Triton's own key lacks the GPU's model, the driver, and the constants outside `key=[...]`.
    """
    from triton.compiler import make_backend
    from triton.runtime import JITFunction, driver
    from triton.runtime.cache import triton_key

    backend = make_backend(driver.active.get_current_target())
    if found := triton_compiler.obstacle(backend, None):
        raise host.UnservedError(*found)
    # Triton makes a benchmark of its own from the arguments `warmup`, `rep` and `use_cuda_graph`.
    is_usual = not tuner._do_bench or tuner._do_bench.__module__ == "triton.runtime.autotuner"
    if not is_usual or tuner.user_defined_pre_hook or tuner.user_defined_post_hook:
        text = "the autotuner has its own benchmark or hooks, which may wait for other ranks"
        raise host.UnservedError("triton-hook", text)
    kernel = tuner.fn
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    # Only `measure` has the arguments that were given by name.
    cells = dict(zip(measure.__code__.co_freevars, measure.__closure__, strict=True))
    given = tuner.nargs | cells["kwargs"].cell_contents
    at_run_time = {"grid", *(each.name for each in kernel.params if not each.is_constexpr)}
    constants = {name: value for name, value in given.items() if name not in at_run_time}
    code = [
        (each.cache_key, list(triton_constants.missing_from_key(each, set(), each is not kernel)))
        for each in (kernel, *constants.values())
        if isinstance(each, JITFunction)
    ]
    devices = driver.active.get_device_interface()
    gpu = identity.gpu_model(devices, driver.active.get_current_device())
    key = (
        (_FORMAT, "timings", gpu, identity.gpu_driver()),
        (triton_key(), triton_compiler.tools(backend)),
        (triton_compiler.variables(), triton_compiler.chosen_knobs()),
        (tuner.num_warmups, tuner.num_reps, tuner.use_cuda_graph),
        (code, repr(tuned_for), {name: repr(value) for name, value in constants.items()}),
        [repr(each.all_kwargs()) for each in configs],
    )
    return key, gpu[0]


def _recall_or_measure(
    daemon: host.Compiler, tuner: Any, tuned_for: object, configs: list[Any], measure: Any
) -> bool:
    """Leaves the tuner as `measure` does, and returns whether stored timings did that."""
    if not (found := daemon.attempt(lambda: _key(tuner, tuned_for, configs, measure))):
        measure()
        return False
    key, labels = found[0], (f"{tuner.base_fn.__name__} (timings)", found[1])

    def recall() -> bool:
        if stored := daemon.read(key, *labels):
            timings = dict(zip(configs, json.loads(stored), strict=True))
            tuner.cache[tuned_for] = min(timings, key=timings.__getitem__)
            tuner.configs_timings = timings
        return bool(stored)

    def publish() -> None:
        value = json.dumps([tuner.configs_timings[each] for each in configs]).encode()
        daemon.write(key, value, *labels, seconds=tuner.bench_time, in_background=True)

    if daemon.attempt(recall):
        return True
    measure()
    daemon.attempt(publish)
    return False


def share(kind: Any, daemon: host.Compiler) -> None:
    """Triton calls `check_disk_cache` only if the application has turned that cache on."""
    check_disk_cache = kind.check_disk_cache

    @functools.wraps(check_disk_cache)
    def check_both(self: Any, tuned_for: Any, configs: list[Any], measure: Any) -> bool:
        is_recalled = False

        def on_local_miss() -> None:
            nonlocal is_recalled
            is_recalled = _recall_or_measure(daemon, self, tuned_for, configs, measure)

        if not tuned_for or any(each.pre_hook for each in configs):  # Triton keeps none of these.
            return bool(check_disk_cache(self, tuned_for, configs, measure))
        return bool(check_disk_cache(self, tuned_for, configs, on_local_miss)) or is_recalled

    kind.check_disk_cache = check_both
