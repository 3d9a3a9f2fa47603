"""Walks a graph, for code from outside PyTorch and for what PyTorch's key leaves out."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

from . import host, inductor_patches
from .inductor_patches import foreign_home, is_own, refuse

# The higher-order operators that have all their code in subgraphs or arguments.
_TRANSPARENT = re.compile(
    r"""cond|while_loop\w*|(associative_)?scan|map_impl|flex_attention(_backward)?|out_dtype
    |tag_activation_checkpoint|wrap(_with_(autocast|set_grad_enabled))?|autograd_function_apply
    |invoke_subgraph|auto_functionalized(_v2)?|with_effects|\w*run_\w+_rng_state|foreach_map""",
    re.VERBOSE,
)


def _check_is_made_of_sizes(number: Any) -> None:
    """The trace may take a Python float for a constant, and no entry keeps the guard on that."""
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    if any(symbol_is_type(each, SymT.FLOAT) for each in number.free_symbols):
        text = "the graph takes a Python float that may vary, on which PyTorch's entry has no guard"
        raise host.UnservedError("inductor-uncacheable", text)


class Survey:
    """Raises UnservedError if the graph calls code from outside PyTorch."""

    def __init__(self, module: Any, inputs: Iterable[Any], *, is_traced: bool) -> None:
        """`is_traced` says that AOTAutograd is yet to trace the graph, and its operators."""
        import torch

        self.devices: set[Any] = set()
        self.operators: set[str] = set()
        self.annotations: list[str] = []  # from the nodes' `meta`
        self._visit(list(inputs))
        for each in getattr(module, "gm", module).modules():
            if not isinstance(each, torch.fx.GraphModule):
                refuse(f"the graph calls a module of the type {type(each).__name__}")
            if each.meta.get("_checkpoint_context_fn") or each.meta.get("nested_region_config"):
                refuse("a checkpoint or a nested region has a function of its own")
            for node in each.graph.nodes:
                self._visit_node(each, node)
        for operator in self.operators:
            inductor_patches.check_python_kernels(operator, is_traced=is_traced)

    @property
    def has_collective(self) -> bool:
        namespaces = (each.partition("::")[0] for each in self.operators)
        return not inductor_patches.COLLECTIVES.isdisjoint(namespaces)

    def _visit_node(self, module: Any, node: Any) -> None:
        import torch

        if node.op == "get_attr":
            self._visit(functools.reduce(getattr, node.target.split("."), module))
        elif node.op == "call_function":
            self._visit(node.target)
        self._visit([node.args, node.kwargs])
        value = node.meta.get("val", node.meta.get("example_value"))
        if isinstance(value, torch.SymFloat):
            _check_is_made_of_sizes(value.node.expr)
        results = value if isinstance(value, list | tuple) else [value]
        self._visit([each for each in results if isinstance(each, torch.Tensor)])
        if notes := {n: node.meta[n] for n in ("custom", "recompute") if node.meta.get(n)}:
            self.annotations.append(f"{node.name} {notes!r}")

    def _visit(self, value: Any) -> None:
        import torch

        kind = type(value)
        if kind in (torch.fx.Node, int, float, bool, str, type(None)):
            return
        if isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                self._visit(each)
        elif isinstance(value, torch.Tensor):
            if kind not in (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor):
                refuse(f"the graph has a tensor of the subclass {kind.__name__}")
            self.devices.add(value.device)
        elif isinstance(value, torch._ops.OpOverloadPacket):
            self._visit([getattr(value, each) for each in value.overloads()])
        elif isinstance(value, torch._ops.OpOverload):
            if value.namespace not in inductor_patches.OWN_NAMESPACES:
                refuse(f"the graph calls the custom operator {value.name()}")
            self.operators.add(value.name())
        elif isinstance(value, torch._ops.HigherOrderOperator):
            if not (is_own(kind.__module__) and _TRANSPARENT.fullmatch(value.name())):
                refuse(f"the graph calls code through {value.name()}")
        elif not isinstance(value, torch.fx.GraphModule):
            is_opaque = "ScriptObject" in kind.__name__ or not is_own(kind.__module__)
            if home := (kind.__module__ if is_opaque else foreign_home(value)):
                refuse(f"the graph uses {getattr(value, '__name__', kind.__name__)} of {home}")
