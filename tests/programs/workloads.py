"""workloads NAME: unmodified programs for a GPU, which tests and benchmarks run.

Each makes its context, prints a line, and waits for its input to end. It then prints the seconds
and the CPU time that its work took, and a sum of each result.
"""

import os
import subprocess
import sys
import time


def cupy():
    """Calls on arrays, images and signals, in two precisions."""
    import cupy as cp
    import numpy as np
    from cupyx.scipy import ndimage, signal, special

    values = np.random.default_rng(1).random((96, 96))
    cp.cuda.Device().synchronize()
    calls = [
        lambda x: cp.sin(x) * cp.exp(-x) + cp.sqrt(x),
        lambda x: cp.where(x > 0.5, x, -x).clip(-0.3, 0.8),
        lambda x: x.sum(axis=0) + x.mean(axis=1),
        lambda x: x.std(axis=0) + x.var(),
        lambda x: x.argmax(axis=1) + x.min(),
        lambda x: cp.cumsum(x, axis=1),
        lambda x: cp.histogram(x, bins=16)[0],
        lambda x: cp.percentile(x, 30),
        lambda x: cp.interp(x[0], cp.sort(x[1]), x[2]),
        lambda x: cp.pad(cp.roll(x, 3), 2, mode="edge"),
        lambda x: x[x > 0.5],
        lambda x: cp.tril(x) + cp.diag(x[0]),
        lambda x: special.erf(x) + special.gammaln(x + 1),
        lambda x: ndimage.gaussian_filter(x, 1.5),
        lambda x: ndimage.median_filter(x, 3),
        lambda x: ndimage.sobel(x),
        lambda x: ndimage.zoom(x, 1.5, order=1),
        lambda x: ndimage.label(x > 0.6)[0] > 0,
        lambda x: ndimage.binary_erosion(x > 0.2),
        lambda x: signal.convolve2d(x, x[:3, :3], mode="same"),
        lambda x: signal.lfilter(x[0, :3], x[1, :1], x),
    ]
    return lambda: [
        float(call(cp.asarray(values.astype(kind))).get().sum())
        for kind in (np.float32, np.float64)
        for call in calls
    ]


def cupy_short():
    """A script of two kernels."""
    import cupy as cp
    import numpy as np

    values = cp.asarray(np.arange(1024.0))
    return lambda: [float((cp.sin(values) + values).get().sum())]


def torch_special():
    """Special functions, which PyTorch compiles with NVRTC, in two precisions."""
    import torch

    values = torch.linspace(0.1, 0.9, 4096).cuda()
    names = "i0e i1 i1e erfcx ndtri log_ndtr entr sinc digamma bessel_j0 bessel_y1 airy_ai"
    return lambda: [
        float(getattr(torch.special, name)(values.to(kind)).cpu().sum())
        for kind in (torch.float32, torch.float64)
        for name in names.split()
    ]


def triton_configs():
    """24 configurations of one kernel, compiled only. This needs no GPU."""
    import matmul
    import triton
    from triton.backends.compiler import GPUTarget

    kinds = dict.fromkeys(("a", "b", "out"), "*fp16") | {"n": "i32"}

    def compiled_size(config):
        signature = kinds | dict.fromkeys(config.kwargs, "constexpr")
        source = triton.compiler.ASTSource(matmul.product, signature, config.kwargs)
        options = {"num_warps": config.num_warps}
        return len(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"])

    return lambda: list(map(compiled_size, matmul.CONFIGS))


def triton_autotuned():
    """Small whole numbers, so that every configuration gives the very same product."""
    import matmul
    import torch
    import triton

    a = (torch.arange(512 * 512) % 3).reshape(512, 512).half().cuda()
    out, tuned = torch.empty_like(a), triton.autotune(matmul.CONFIGS, key=["n"])(matmul.product)

    def work():
        tuned[lambda meta: (512 // meta["rows"], 512 // meta["columns"])](a, a, out, 512)
        assert torch.equal(out, a @ a)
        return [float(out.cpu().double().sum())]

    return work


def torch_compile():
    """Two transformer layers, forward and back."""
    import torch

    torch.manual_seed(1)
    layers = (torch.nn.TransformerEncoderLayer(256, 4, 512, 0, batch_first=True) for _ in range(2))
    model, given = torch.nn.Sequential(*layers).cuda(), torch.randn(8, 64, 256).cuda()

    def work():
        out = torch.compile(model)(given)
        (out * given).mean().backward()
        results = out, *(each.grad for each in model.parameters())
        return [float(each.detach().cpu().abs().sum()) for each in results]

    return work


def torch_convnet():
    """A small network like ConvNeXt, forward and back."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
            wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            self.channels = nn.Sequential(nn.LayerNorm(width), *wide)
            self.scale = nn.Parameter(torch.full((width,), 0.1))

        def forward(self, x):
            change = self.scale * self.channels(self.mix(x).permute(0, 2, 3, 1))
            return x + change.permute(0, 3, 1, 2)

    torch.manual_seed(1)
    torch.backends.cudnn.allow_tf32 = False  # Its rounding would hide a wrong result.
    layers = [nn.Conv2d(3, 32, 4, 4), Block(32)]
    for width in 64, 128:
        shrink = nn.GroupNorm(1, width // 2), nn.Conv2d(width // 2, width, 2, 2)
        layers += *shrink, Block(width), Block(width)
    layers += nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(128), nn.Linear(128, 10)
    model, given = nn.Sequential(*layers).cuda(), torch.randn(8, 3, 64, 64).cuda()

    def work():
        out = torch.compile(model)(given)
        out.square().mean().backward()
        results = out, *(each.grad for each in model.parameters())
        return [float(each.detach().cpu().abs().sum()) for each in results]

    return work


def torch_flex():
    """FlexAttention with a bias and a sliding window, autotuned, forward and back."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def is_visible(batch, head, query, key):
        return (key <= query) & (query - key < 256)

    def biased(score, batch, head, query, key):
        return score + (key - query) * (head + 1) / 64

    torch.manual_seed(1)
    *inputs, weights = (torch.randn(2, 4, 1024, 64).half().cuda() for _ in range(4))
    inputs = [each.requires_grad_() for each in inputs]
    mask = create_block_mask(is_visible, None, None, 1024, 1024, weights.device)

    def work():
        out = torch.compile(flex_attention, mode="max-autotune")(*inputs, biased, mask)
        out.backward(weights)
        results = out, *(each.grad for each in inputs)
        return [float(each.detach().cpu().double().abs().sum()) for each in results]

    return work


def jax_flax():
    """A small vision transformer in Flax: its initialisation, and three steps of AdamW."""
    import jax
    import numpy as np
    import optax
    from flax import linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in 32, 64, 128:
                x = nn.gelu(nn.GroupNorm(8)(nn.Conv(width, (3, 3), 2)(x)))
            x = x.reshape(len(x), -1, 128)
            for _ in range(3):
                x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
                x += nn.Dense(128)(nn.gelu(nn.Dense(512)(nn.LayerNorm()(x))))
            return nn.Dense(10)(x.mean(axis=1))

    random, model, optimizer = np.random.default_rng(1), Model(), optax.adamw(1e-5)
    images, labels = random.random((16, 64, 64, 3), np.float32), random.integers(0, 10, 16)
    jax.device_put(labels).block_until_ready()

    def loss_of(weights, images, labels):
        scores = model.apply(weights, images)
        return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()

    @jax.jit
    def step(weights, state, images, labels):
        loss, gradient = jax.value_and_grad(loss_of)(weights, images, labels)
        changes, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, changes), state, loss

    def work():
        weights, losses = model.init(jax.random.key(1), images), []
        state = optimizer.init(weights)
        for _ in range(3):
            weights, state, loss = step(weights, state, images, labels)
            losses.append(float(loss))
        return losses

    return work


def jax_numpyro():
    """A hierarchical regression in NumPyro, by variational inference and then by NUTS."""
    import jax
    import numpy as np
    import numpyro
    from numpyro import distributions, infer

    random = np.random.default_rng(1)
    inputs, groups = random.normal(size=(256, 8)).astype(np.float32), random.integers(0, 6, 256)
    outputs = (inputs.sum(axis=1) + groups + random.normal(size=256)).astype(np.float32)
    jax.device_put(groups).block_until_ready()

    def model(seen=None):
        spread = numpyro.sample("spread", distributions.HalfNormal(3))
        levels = numpyro.sample("levels", distributions.Normal(0, spread).expand([6]).to_event())
        slopes = numpyro.sample("slopes", distributions.StudentT(4).expand([8]).to_event())
        noise = numpyro.sample("noise", distributions.Gamma(2, 2))
        mean = levels[groups] + (inputs * slopes).sum(axis=1)
        numpyro.sample("seen", distributions.Normal(mean, noise), obs=seen)

    def work():
        key, guide = jax.random.key(1), infer.autoguide.AutoMultivariateNormal(model)
        fitting = infer.SVI(model, guide, numpyro.optim.Adam(0.02), infer.Trace_ELBO())
        fit = fitting.run(key, 300, outputs, progress_bar=False)
        # A long or adapting chain would magnify the rounding, which depends on autotuning.
        start = infer.init_to_value(values=guide.median(fit.params))
        kernel = infer.NUTS(model, step_size=0.01, max_tree_depth=3, init_strategy=start)
        chain = infer.MCMC(kernel, num_warmup=0, num_samples=10, progress_bar=False)
        chain.run(key, outputs)
        predicted = infer.Predictive(model, chain.get_samples())(key)["seen"]
        results = fit.losses[-1], predicted, *chain.get_samples().values()
        return [float(np.abs(each).sum()) for each in results]

    return work


def thrust():
    """A library that is shipped as PTX. It is built first, unless the folder BUILT has it."""
    import ctypes

    path = os.path.join(os.environ["BUILT"], "thrust.so")
    if not os.path.exists(path):
        source = os.path.join(os.path.dirname(__file__), "thrust.cu")
        flags = "-shared", "-Xcompiler=-fPIC", "-gencode=arch=compute_75,code=compute_75"
        subprocess.run(["nvcc", *flags, "-o", f"{path}.{os.getpid()}", source], check=True)
        os.replace(f"{path}.{os.getpid()}", path)
    library = ctypes.CDLL(path)
    library.start()
    library.work.restype = ctypes.c_double
    return lambda: [library.work()]


def cudnn_cufft():
    """cuDNN's attention in several shapes, and transforms of odd lengths."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.manual_seed(1)
    shapes = [(2, 4, length, width) for length in (128, 384) for width in (64, 128)]
    inputs = [torch.randn(shape).half().cuda() for shape in shapes]
    signals = [torch.randn(8, length).cuda() for length in (1009, 2187, 3125, 4199, 10007)]
    attend = torch.nn.functional.scaled_dot_product_attention

    def work():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            results = [attend(x, x, x, is_causal=each) for x in inputs for each in (False, True)]
        results += [torch.view_as_real(torch.fft.fft(each)) for each in signals]
        return [float(each.cpu().double().abs().sum()) for each in results]

    return work


def linker():
    """cuda.core links LTO IR, which NVRTC has made beforehand."""
    import zlib

    from cuda import core

    device = core.Device()
    device.set_current()
    step = "x = lgamma(x + N) + erfcinv(sin(x)) * jn(N, x) + pow(x, tan(x));"
    function = f"template <int N> __device__ double f(double x) {{ {step * 3} return x; }}\n"
    kernel = 'extern "C" __global__ void k{0}(double *x) {{ *x = f<{0}>(*x); }}\n'
    arch = f"sm_{device.arch}"
    options = core.ProgramOptions(arch=arch, link_time_optimization=True, name="k.cu")
    sources = [function + "".join(map(kernel.format, range(n, n + 3))) for n in range(2, 14, 3)]
    parts = [core.Program(each, "c++", options).compile("ltoir") for each in sources]
    linking = core.LinkerOptions(arch=arch, link_time_optimization=True)
    return lambda: [zlib.crc32(core.Linker(e, options=linking).link("cubin").code) for e in parts]


def extension():
    """A CUDA extension of PyTorch, with its binding file."""
    import torch
    from torch.utils.cpp_extension import load_inline

    given = torch.arange(1024.0).cuda()
    source = """
        __global__ void twice(float *x) { x[threadIdx.x] *= 2; }
        torch::Tensor doubled(torch::Tensor x) {
          twice<<<1, x.numel()>>>(x.data_ptr<float>());
          return x;
        }"""
    head = "torch::Tensor doubled(torch::Tensor x);"

    def work():
        module = load_inline("e", head, source, functions=["doubled"])
        return [float(module.doubled(given).cpu().sum())]

    return work


def cupy_nvcc():
    """Three kernels on CUB, which CuPy gives to nvcc."""
    import cupy as cp

    source = """
        #include <cub/block/block_radix_sort.cuh>
        extern "C" __global__ void sort(int *x) {
          using Sort = cub::BlockRadixSort<int, 128, ITEMS>;
          __shared__ typename Sort::TempStorage storage;
          int own[ITEMS];
          for (int i = 0; i < ITEMS; i++) own[i] = x[threadIdx.x * ITEMS + i];
          Sort(storage).Sort(own);
          for (int i = 0; i < ITEMS; i++) x[threadIdx.x * ITEMS + i] = own[i];
        }"""
    arrays = {n: cp.asarray(list(range(128 * n, 0, -1)), "int32") for n in (2, 4, 8)}

    def work():
        for n, array in arrays.items():
            text = source.replace("ITEMS", str(n))
            cp.RawKernel(text, "sort", ("-std=c++17",), backend="nvcc")((1,), (128,), (array,))
        return [int(each.get()[5]) for each in arrays.values()]

    return work


def tinygrad():
    """A small network, forward and back. tinygrad loads each binary anew after its build."""
    os.environ["DEV"] = "CL"
    from tinygrad import Device, Tensor, nn

    Device["CL"].synchronize()

    def work():
        Tensor.manual_seed(1)
        first, last = nn.Conv2d(1, 8, 3), nn.Linear(8 * 13 * 13, 10)
        out = last(first(Tensor.rand(4, 1, 28, 28)).relu().max_pool2d().flatten(1)).log_softmax()
        (gradient,) = out.sum().gradient(first.weight)
        return [out.sum().item(), gradient.abs().sum().item()]

    return work


def opencv():
    """Filters on OpenCL images. Without its own cache, OpenCV never asks for a binary."""
    os.environ.update(OPENCV_OPENCL_DEVICE=":ALL:0", OPENCV_OPENCL_CACHE_ENABLE="0")
    import cv2
    import numpy as np

    image = cv2.UMat(np.random.default_rng(1).integers(0, 255, (256, 256, 3), np.uint8))
    assert cv2.ocl.useOpenCL()

    def work():
        grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
        results = (
            cv2.GaussianBlur(grey, (7, 7), 1.5),
            cv2.resize(image, (100, 100)),
            cv2.Sobel(grey, cv2.CV_16S, 1, 0),
            cv2.medianBlur(grey, 3),
            cv2.pyrDown(grey),
            cv2.erode(grey, np.ones((5, 5), np.uint8)),
        )
        return [int(each.get().sum()) for each in results]

    return work


if __name__ == "__main__":
    work = globals()[sys.argv[1]]()
    print("ready", flush=True)
    sys.stdin.read()
    started, cpu = time.perf_counter(), sum(os.times()[:4])
    results = work()
    print(time.perf_counter() - started, sum(os.times()[:4]) - cpu, *results)
