"""triton_tuning CASE...: runs Triton's autotuner on a stand-in driver, with an empty local cache.

No kernel is launched, and the timings are made up: FASTEST names the block that wins. For each case
it prints the block that was chosen, and how many configs were timed.
"""

import os
import sys
import tempfile
import time
import types

import settings
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

gpu, launched, timed = types.SimpleNamespace(), [], []


def benchmark(launch, quantiles):
    if "STALL" in os.environ:
        with open(os.environ["STALL"], "w") as file:
            file.write(str(os.getpid()))
        time.sleep(200)
    launch()
    timed.append(launched[-1])
    return [1.0 if launched[-1] == int(os.environ["FASTEST"]) else 2.0] * len(quantiles)


driver = types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_device_interface=lambda: types.SimpleNamespace(get_device_properties=lambda _: gpu),
    get_benchmarker=lambda: benchmark,
)
triton.runtime.driver.set_active(driver)


def tune(model="H200", size=64, scale=1, blocks=(16, 32, 64), **options):
    @triton.jit
    def fill(size, SCALE: tl.constexpr, BLOCK: tl.constexpr):
        tl.device_print("", size * SCALE * BLOCK + settings.N)

    gpu.name = model
    fill.run = lambda *_, BLOCK, **__: launched.append(BLOCK)
    configs = [triton.Config({"BLOCK": each}) for each in blocks]
    triton.autotune(configs, key=["size"], **options)(fill)[(1,)](size, SCALE=scale)


CASES = {
    "plain": {},
    "model": {"model": "H100"},
    "argument": {"size": 128},
    "constant": {"scale": 2},
    "configs": {"blocks": (16, 32, 64, 128)},
    "own_benchmark": {"do_bench": benchmark},
}
for name in sys.argv[1:]:
    timed.clear()
    triton.knobs.cache.dir = tempfile.mkdtemp(dir=os.environ["TRITON_CACHE_DIR"])
    tune(**CASES[name])
    print("result", launched[-1], len(timed))
