"""Prewarming CUDA variants."""

import importlib.util
import os

from benchmarks.lab import Row, UnavailableError, in_turns, timed
from tests.support import ROOT


def nvrtc(lab):
    if not importlib.util.find_spec("cuda"):
        raise UnavailableError("the cuda extra is not installed")
    variants = [f"-DTILE={tile} -DWORK={work}" for tile in (8, 16) for work in range(1, 9)]
    config = lab.folder / "cuda.toml"
    config.write_text(
        f"""[[routine]]
        name = "gemm"
        backend = "cuda"
        sources = ["{ROOT}/configs/kernels/gemm.cu"]
        name_expressions = ["gemm<float>", "gemm<double>"]
        architectures = ["sm_75", "sm_80", "sm_89", "sm_90"]
        variants = {variants}"""
    )

    def ours():
        daemon = lab.daemon()
        seconds = timed(daemon.cli, "prewarm", "--config", config)
        assert daemon.counted("compiles") == 64
        daemon.stop()
        return seconds

    def theirs():
        return lab.alone(lab.script("nvrtc_in_turn", config), os.environ | lab.home())

    yield Row(
        "Prewarm 64 NVRTC programs", "one process", *in_turns(min(lab.repeats, 3), ours, theirs)
    )
