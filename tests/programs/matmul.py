"""A tiled product of square matrices in Triton, with 24 configurations."""

import itertools

import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"rows": rows, "columns": columns, "depth": depth}, num_warps=warps)
    for rows, columns, depth, warps in itertools.product((32, 64, 128), (64, 128), (32, 64), (4, 8))
]


@triton.jit
def product(a, b, out, n, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr):
    down = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    across = tl.program_id(1) * columns + tl.arange(0, columns)[None, :]
    total = tl.zeros((rows, columns), tl.float32)
    for start in range(0, n, depth):
        inner = start + tl.arange(0, depth)
        left = tl.load(a + down * n + inner[None, :])
        total += tl.dot(left, tl.load(b + inner[:, None] * n + across))
    tl.store(out + down * n + across, total.to(tl.float16))
