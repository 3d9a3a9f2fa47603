"""The OpenCL back end. Its class loads at first use, since a client's hit does without it."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name not in ("BACKEND", "OpenCL", "SPIRV"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.backend"), name)
