"""inductor_graphs CASE...: runs each case through `torch.compile`, with an empty local cache.

For each it prints a line of JSON: its name, its results, and how many graphs were traced and how
many lowered. A `+` after its name makes a case another program, which PyTorch's key may take for
the same. Most graphs are matrix products, for which Inductor needs no C++ compiler.
"""

import contextlib
import ctypes
import functools
import json
import marshal
import os
import signal
import sys
import time
import warnings
from unittest import mock

import torch
from torch._dynamo.utils import counters
from torch._inductor import config, cpu_vec_isa
from torch._inductor.utils import fresh_cache

signal.alarm(280)  # A rank that hangs fails its test.
warnings.simplefilter("ignore")
cpu_vec_isa.valid_vec_isa_list = list  # Its trial compiles take many seconds.
config.cpp_cache_precompile_headers = False
CHANGED = False
aten = torch.ops.aten


def matrix(rows=4, columns=4, *, grad=False):
    values = torch.arange(1.0, rows * columns + 1).reshape(rows, columns) / 7
    return values.clone().requires_grad_(grad)


def product(x, y):
    return x @ y


def run(function, *inputs, **options):
    result = torch.compile(function, fullgraph=True, **options)(*inputs)
    if result.requires_grad:
        result.backward(torch.ones_like(result))
    return [
        str(result.dtype),
        result.tolist(),
        [x.grad.tolist() for x in inputs if x.grad is not None],
    ]


def training():
    return run(product, matrix(5 if CHANGED else 4, grad=True), matrix(grad=True))


def constant():
    factor = 3 if CHANGED else 2
    return run(lambda x: torch.addmm(x, x, x, alpha=factor), matrix())


def operator():
    return run(lambda x: x.t() @ x if CHANGED else x @ x, matrix(3, 3))


def precision():
    """The AOTAutograd key of PyTorch 2.10 says only that autocast is on."""
    fallbacks = config.patch(fallback_by_default=True)
    with fallbacks, torch.autocast("cpu", torch.float16 if CHANGED else torch.bfloat16):
        return run(product, matrix(), matrix())


def flag():
    with torch.backends.mkldnn.flags(enabled=not CHANGED):
        return run(product, matrix(2), matrix())


def guards():
    """One graph has two variants, since the slice guards on whether it takes all rows."""
    compiled = torch.compile(lambda x, y: x[:6] @ y, dynamic=True)
    sizes = (9, 5, 11, 3) if CHANGED else (5, 9, 3, 11)
    return [compiled(matrix(rows), matrix()).tolist() for rows in sizes]


def constant_tensor():
    @torch.compiler.assume_constant_result
    def weights():
        return matrix(10, 10) + CHANGED

    return run(lambda x: x @ weights(), matrix(10, 10))


def shared_memory():
    """PyTorch's key is the same whether or not one input is a view of the other."""

    def overwrite(x, y, z):
        torch.mm(z, z, out=x)
        return y @ z

    x, z = matrix(), matrix()
    with config.patch(fallback_by_default=True):
        return run(overwrite, x, x.view(4, 4) if CHANGED else matrix(), z)


def varying_float():
    """One use makes a tensor of it, and the other a constant."""

    def scaled(x, factor):
        return torch.addmm(x, x, x, alpha=factor), x * factor

    with config.patch(fallback_by_default=True):
        compiled = torch.compile(scaled, dynamic=True)
        return [each.tolist() for each in compiled(matrix(), 2.5 if CHANGED else 1.5)]


def frozen():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor(3.0 if CHANGED else 2.0))

        def forward(self, x):
            return x * self.scale

    with config.patch(freezing=True, fallback_by_default=True), torch.no_grad():
        return run(Scaled().eval(), matrix())


def offset():
    rows = matrix(8)[2 if CHANGED else 1 :][:5]
    return run(lambda x: x.as_strided((2, 2), (2, 1), 12) @ x[:2, :2], rows)


def function():
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x @ x

        @staticmethod
        def backward(context, grad):
            (x,) = context.saved_tensors
            return grad @ x if CHANGED else x @ grad

    return run(Function.apply, matrix(grad=True))


def formula(context, grad):
    return grad.t() @ grad if CHANGED else torch.addmm(grad, grad, grad)


def custom_operator():
    @torch.library.custom_op("own::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    square.register_fake(torch.empty_like)
    square.register_autograd(formula)
    return run(lambda x: torch.ops.own.square(x), matrix(grad=True))


def body(x):
    return x.t() @ x if CHANGED else x @ x


def composite_operator():
    with torch.library._scoped_library("composite", "FRAGMENT") as library:
        library.define("f(Tensor x) -> Tensor")
        library.impl("f", body, "CompositeImplicitAutograd")
        return run(lambda x: torch.ops.composite.f(x), matrix(6, 6))


def overridden_formula():
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        torch.library.register_autograd("aten::linalg_matrix_exp", formula, lib=library)
        return run(torch.linalg.matrix_exp, (matrix() / 9).requires_grad_())


def decomposition():
    from torch._inductor.decomposition import decompositions, fast_random_decomps

    try:
        with mock.patch.dict(decompositions, {aten.tan.default: body}):
            fast_random_decomps.cache_clear()
            return run(torch.tan, matrix())
    finally:
        fast_random_decomps.cache_clear()


def lowering():
    from torch._inductor.lowering import lowerings

    def lower(x):
        return lowerings[aten.mm.default](
            lowerings[aten.permute.default](x, [1, 0]) if CHANGED else x, x
        )

    with mock.patch.dict(lowerings, {aten.cosh.default: lower}):
        return run(torch.cosh, matrix())


def python_dispatcher():
    operator, key = aten.asinh.default, torch._C.DispatchKey.CompositeImplicitAutograd
    with mock.patch.dict(operator.py_kernels, {torch._C.DispatchKey.Autograd: body, key: body}):
        operator._dispatch_cache.clear()
        return run(torch.asinh, matrix())


def subclass():
    from torch.utils._pytree import tree_map_only

    class Wrapper(torch.Tensor):
        @torch.compiler.disable
        def __new__(cls, inner):
            return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

        @torch.compiler.disable
        def __init__(self, inner):
            self.inner = inner

        def __repr__(self):
            return "Wrapper"

        def __tensor_flatten__(self):
            return ["inner"], None

        @staticmethod
        def __tensor_unflatten__(parts, *_):
            return Wrapper(parts["inner"])

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), named=None):
            arguments = tree_map_only(Wrapper, lambda x: x.inner, arguments)
            return Wrapper(
                body(*arguments) if function is aten.neg.default else function(*arguments)
            )

    return torch.compile(lambda x: -x)(Wrapper(matrix(9, 9))).inner.tolist()


def patched_method():
    with mock.patch.object(torch.Tensor, "sinh", body):
        return run(lambda x: x.sinh(), matrix())


def custom_pass():
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=aten.mm.default):
                node.args = node.args[::-1] if CHANGED else node.args

        def uuid(self):
            return "never changed"

    with config.patch(post_grad_custom_post_pass=Pass()):
        return run(product, matrix(), matrix() + 1)


def choices():
    """Where PyTorch can combine several handlers, the combination is of a class of its own."""
    from torch._inductor import choices
    from torch._inductor.virtualized import V

    class Choices(choices.InductorChoices):
        def uuid(self):
            return "never changed"

    combine = getattr(choices, "_ComposedInductorChoices", lambda handlers: handlers[0])
    with V.set_choices_handler(combine([Choices(), Choices()])):
        return run(product, matrix(14), matrix())


def device_code():
    from torch._inductor.codegen import common

    class Overrides(type(common.get_device_op_overrides("cpu"))):
        pass

    with mock.patch.dict(common.device_op_overrides_dict, cpu=Overrides()):
        return run(product, matrix(15), matrix())


def own_back_end():
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def swapping(module, *arguments, **named):
        for node in module.graph.find_nodes(op="call_function", target=aten.mm.default):
            node.args = node.args[::-1] if CHANGED else node.args
        module.recompile()
        return compile_fx_inner(module, *arguments, **named)

    backend = functools.partial(compile_fx, inner_compile=swapping)
    return run(product, matrix(11, 11), matrix(11, 11) + 1, backend=backend)


def pattern():
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

    with mock.patch.dict(pass_patterns[1].patterns, {("call_function", aten.mm.default): []}):

        @register_graph_pattern(
            CallFunction(aten.mm.default, Arg(), Arg()), pass_dict=pass_patterns[1]
        )
        def swap(match, x, y):
            match.output_node().args = (y, x) if CHANGED else (x, y)

        return run(product, matrix(12, 12), matrix(12, 12) + 1)


def extension():
    """The library is linked to PyTorch's. Its changed form registers a kernel for `aten::tanh`."""
    ctypes.CDLL(os.environ["EXTENSION" + "_CHANGED" * CHANGED]).start()
    return run(product, matrix(13), matrix())


def switched_off():
    with config.patch(fx_graph_remote_cache=False):
        return run(product, matrix(7), matrix())


def own_remote():
    from torch._inductor.remote_cache import RemoteFxGraphCache

    store = mock.Mock(get=lambda key: None)
    override = mock.patch.object(RemoteFxGraphCache, "backend_override_cls", lambda: store)
    with override, config.patch(fx_graph_remote_cache=True):
        return run(product, matrix(8), matrix()), store.put.call_count


def kernel():
    """The second graph is looked up with the first one's library in the process."""
    values = torch.arange(8.0)
    return run(lambda x: (x * 2 + 1).sum(), values)[1], run(lambda x: x.max(), values)[1]


def stalled():
    """Stands still after both lookups have missed, and leaves its process's number."""

    def stall(frame, *_):
        if frame.f_code.co_name == "fx_codegen_and_compile":
            with open(os.environ["STALL"], "w") as file:
                file.write(str(os.getpid()))
            time.sleep(200)

    sys.setprofile(stall)
    return constant()


def spoiled():
    """What this case stores is cut short, as PyTorch sees it."""
    adapter = sys.modules["_compiled_adapters.inductor"]
    dumps = mock.Mock(dumps=lambda variants: marshal.dumps([(x[:9], y) for x, y in variants]))
    with mock.patch.object(adapter, "marshal", dumps):
        return operator()


@contextlib.contextmanager
def job():
    if "RANK" in os.environ:
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        torch.distributed.init_process_group("gloo", f"file://{os.environ['MEETING']}", **place)
    yield
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()


def collective():
    from torch.distributed._functional_collectives import all_gather_tensor

    return run(lambda x: all_gather_tensor(x @ x, 0, torch.distributed.group.WORLD), matrix())


def in_step():
    """Each rank's partitioner waits for the other's, if the graph has a collective."""
    from torch.distributed._functional_collectives import all_gather_tensor

    def step(x, y):
        return all_gather_tensor(x, 0, torch.distributed.group.WORLD) @ y

    def gather_after_a_pause(*arguments, **named):
        """In PyTorch 2.10, Gloo can hang if the partitioner starts a collective as one ends."""
        time.sleep(0.2)
        return gather(*arguments, **named)

    module = torch.distributed.distributed_c10d
    gather, pause = module.all_gather, mock.patch.object(module, "all_gather", gather_after_a_pause)
    with pause, torch._functorch.config.patch(_sync_decision_cross_ranks=True):
        return run(step, matrix(), matrix(grad=True))


with job():
    for name in sys.argv[1:]:
        torch._dynamo.reset()
        counters.clear()
        CHANGED = name.endswith("+")
        with fresh_cache() if name != "kernel" else contextlib.nullcontext():
            results = globals()[name.rstrip("+")]()
        traced = sum(counters["aot_autograd"][f"autograd_cache_{x}"] for x in ("miss", "bypass"))
        lowered = sum(counters["inductor"][f"fxgraph_cache_{x}"] for x in ("miss", "bypass"))
        print(json.dumps([name, results, traced, lowered]), flush=True)
