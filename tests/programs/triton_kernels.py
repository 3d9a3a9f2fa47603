"""triton_kernels [NUMBER...]: compiles kernels for a GPU that need not be there.

It prints a digest of each kernel's files and metadata, and imports nothing of ours.
"""

import hashlib
import os
import sys
from pathlib import Path

import settings
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TARGETS = {"cuda": GPUTarget("cuda", 90, 32), "hip": GPUTarget("hip", "gfx942", 64)}


@triton.jit
def fill(out, value: tl.constexpr):
    places = tl.arange(0, 64)
    tl.store(out + places, tl.sum(places) + value + settings.N)
    if value == 13:
        tl.inline_asm_elementwise("nonsense;", "=r", [], tl.int32, is_pure=False, pack=1)


for number in sys.argv[1:]:
    source = ASTSource(fill, {"out": "*i32", "value": "constexpr"}, {"value": int(number)})
    try:
        kernel = triton.compile(source, target=TARGETS[os.environ.get("TARGET", "cuda")])
    except triton.TritonError as error:
        print("result", type(error).__name__)
        continue
    files = {name: Path(path).read_bytes() for name, path in kernel.metadata_group.items()}
    del files["fill.json"]
    about = sorted(files.items()), kernel.metadata._replace(hash="")
    print("result", hashlib.sha256(repr(about).encode()).hexdigest(), len(files))
