"""Describes the arrays that a routine is called with."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any

from compiled.errors import RequestError
from compiled.protocol.records import Shapes, Tensor

_TEXT = re.compile(r"\s*(\w+)\[([\d, ]*)\](?::(-?\d+(?:,-?\d+)*))?\s*")


def shapes(inputs: Iterable[Any], outputs: Iterable[Any] = ()) -> Shapes:
    """Each item is an array of NumPy, PyOpenCL, CuPy or PyTorch, or text: "float32[64,32]" for a
    contiguous one, "float32[64,32]:1,64" with strides in elements."""
    return Shapes(tuple(map(_tensor, inputs)), tuple(map(_tensor, outputs)))


def _contiguous(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _tensor(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item
    if isinstance(item, str) and (match := _TEXT.fullmatch(item)):
        shape, strides = (tuple(map(int, re.findall(r"-?\d+", match[n] or ""))) for n in (2, 3))
        if len(strides) in (0, len(shape)):
            return Tensor(shape, strides or _contiguous(shape), match[1].lower())
    elif hasattr(item, "shape") and hasattr(item, "dtype"):
        if hasattr(item, "strides"):
            strides = tuple(int(step) // item.dtype.itemsize for step in item.strides)
        else:
            strides = tuple(item.stride())
        return Tensor(tuple(map(int, item.shape)), strides, str(item.dtype).removeprefix("torch."))
    raise RequestError(f'expected an array or text such as "float32[64,32]", not {item!r}')


def show(given: Shapes) -> str:
    def one(tensor: Tensor) -> str:
        text = f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"
        plain = tensor.strides == _contiguous(tensor.shape)
        return text if plain else f"{text}:{','.join(map(str, tensor.strides))}"

    return f"{' '.join(map(one, given.inputs))} -> {' '.join(map(one, given.outputs))}".strip()


def parse(text: str) -> Shapes:
    """The reverse of `show`."""
    inputs, _, outputs = re.sub(r",\s+", ",", text).partition("->")
    return shapes(inputs.split(), outputs.split())
