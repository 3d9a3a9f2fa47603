"""inductor_kernels CASE...: runs `torch.compile` for a stand-in GPU, with an empty local cache.

For each case it prints a line of JSON: its name, the instructions of its kernel's configs as
digests, how many graphs were lowered, and how often ptxas assembled in this process.
"""

import contextlib
import hashlib
import json
import os
import re
import sys
from pathlib import Path
from unittest import mock

import stand_in_gpu as gpu
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.utils import fresh_cache
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.runtime.cache import get_cache_manager


def run(function, *inputs):
    with contextlib.suppress(gpu.LaunchError):
        torch.compile(function, fullgraph=True)(*inputs)
    return gpu.kernels[-1]


def on_gpu(index, term=1):
    """The scan has a helper function, whose symbol holds the name of the generated module."""
    return run(lambda x: (x + term).cumsum(0), gpu.tensor(64, index=index))


def lookup(index):
    """Its kernel asserts that each place is within the table."""
    places = gpu.tensor(64, index=index, dtype=torch.int64)
    return run(lambda x, y: x.gather(0, y), gpu.tensor(9, index=index), places)


def attention(slope):
    def biased(score, batch, head, query, key):
        return score + (key - query) * slope

    inputs = (gpu.tensor(1, 1, 128, 16, dtype=torch.float16) for _ in range(3))
    mask = create_block_mask(lambda batch, head, query, key: key <= query, 1, 1, 128, 128, "cpu")
    for name, each in vars(mask).items():
        if isinstance(each, torch.Tensor):
            setattr(mask, name, gpu.tensor(*each.shape, dtype=each.dtype))
    return run(flex_attention, *inputs, biased, mask)


def tuned(model="H200", **settings):
    """Where PyTorch would time several configs, the last one wins."""
    with mock.patch.object(gpu.properties, "name", model), config.patch(settings):
        kernel = run(torch.sin, gpu.tensor(1 << 16))
        if len(kernel.compile_results) > 1:
            kernel.save_cache_hook(kernel.compile_results[-1].config, 10**6)
    return kernel


def tuned_in_worker():
    with config.patch(compile_threads=2):
        AsyncCompile.wakeup()
        AsyncCompile.wait_pool_ready()
        return tuned(fx_graph_cache=False)


def instructions(result):
    (file,) = Path(get_cache_manager(result.kernel.hash).cache_dir).glob("*.ptx")
    lines = re.findall(r"(?m)^\s+[a-z@].*;", file.read_text())
    assert lines
    return hashlib.sha256("".join(lines).encode()).hexdigest()


CASES = {
    "first_gpu": lambda: on_gpu(0),
    "second_gpu": lambda: on_gpu(1),
    "constant": lambda: on_gpu(1, term=2),
    "first_lookup": lambda: lookup(0),
    "second_lookup": lambda: lookup(1),
    "attention": lambda: attention(2),
    "other_bias": lambda: attention(3),
    "tuned": tuned,
    "kept": tuned,  # in the usual local cache
    "tuned_in_worker": tuned_in_worker,
    "other_model": lambda: tuned("H100"),
    "switched_off": lambda: tuned(autotune_remote_cache=False),
}

commands = []
sys.addaudithook(lambda event, given: event == "subprocess.Popen" and commands.append(given[1]))
for name in sys.argv[1:]:
    torch._dynamo.reset()
    counters.clear()
    commands.clear()
    with contextlib.nullcontext() if name == "kept" else fresh_cache():
        results = [*map(instructions, CASES[name]().compile_results)]
    assembled = sum("ptxas" in os.fspath(each[0]) and "-o" in each for each in commands)
    lowered = counters["inductor"]["fxgraph_cache_miss"]
    print(json.dumps([name, results, lowered, assembled]), flush=True)
