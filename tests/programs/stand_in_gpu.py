"""Lets PyTorch for the CPU trace, lower and assemble for a GPU that is not there.

Tensors are fake, and no kernel is loaded or launched. All else is the real Inductor and Triton.
"""

import sys
import types

import torch
import triton
from torch._dynamo.output_graph import OutputGraph
from torch._inductor import config, output_code
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.fx_passes import joint_graph
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._subclasses import FakeTensorMode
from triton.backends.compiler import GPUTarget

__name__ = "torch.stand_in_gpu"  # or else the adapter would see a patched PyTorch, and step aside
properties = types.SimpleNamespace(
    name="H200",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)
kernels = []  # those that would have been loaded
_mode = FakeTensorMode(allow_non_fake_inputs=True)
_compile_kernel = AsyncCompile.triton


class LaunchError(Exception):
    """A graph has been compiled or loaded, and would run now."""


def tensor(*shape, index=0, dtype=torch.float32):
    with _mode:
        return torch.empty(shape, dtype=dtype, device=f"cuda:{index}")


def _compile_without_driver(self, name, text, **options):
    """The text also reaches the compile workers, which do not import this module."""
    text = text.replace("set_driver_to_gpu()", "set_driver_to_gpu = lambda: None")
    return _compile_kernel(self, name, text, **options)


def _example_inputs(graph):
    """PyTorch 2.10 takes fake inputs only from the mode in which it compiles."""
    return [graph.fake_mode.from_tensor(x.example, static_shapes=True) for x in graph.graphargs]


def _launch(*_):
    raise LaunchError


vars(torch.cuda).update(
    get_device_properties=lambda *_: properties,
    _get_device_properties=lambda *_: properties,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 2,
    _lazy_init=lambda: None,
    _exchange_device=lambda _: 0,
    _maybe_exchange_device=lambda _: 0,
)
torch._dynamo.device_interface.CudaInterface.is_available = staticmethod(lambda: True)
torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties = lambda *_: properties
torch.utils._triton.has_triton.cache_clear()
triton.runtime.driver.set_active(
    types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
)
torch._C._cuda_getCurrentRawStream = None
OutputGraph.example_inputs = _example_inputs
triton_helpers.set_driver_to_gpu = lambda: None
AsyncCompile.triton = _compile_without_driver
triton_heuristics.CachingAutotuner._make_launchers = lambda kernel: kernels.append(kernel)
output_code.CompiledFxGraph.__call__ = _launch
# These three would use the device.
sys.modules["torch._higher_order_ops.flex_attention"]._permute_strides = lambda result, _: result
joint_graph.lazy_init = lambda *_: None
config.joint_graph_constant_folding = False
config.compile_threads = 1
