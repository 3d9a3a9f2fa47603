"""python -m benchmarks [NAME...]: each line is a ratio, measured side by side."""

import argparse
import compileall
import json
import tempfile
from pathlib import Path

import compiled
import compiled_daemon
from benchmarks import (
    applications,
    cold,
    daemon,
    far,
    first,
    fleet,
    large,
    nvcc,
    nvrtc,
    trees,
    warm,
)
from benchmarks.lab import Lab, UnavailableError

ALL = {
    each.__name__: each
    for each in (
        *(cold.prewarm, cold.herd, cold.miss, cold.container, cold.first_result),
        *(warm.hit, warm.kernels, daemon.round_trip, daemon.busy, daemon.scale, daemon.listing),
        *(applications.cupy, applications.pytorch),
        *(applications.triton, applications.torch_compile),
        *(applications.tinygrad, applications.opencv),
        *(nvrtc.nvrtc, nvcc.nvcc, trees.headers, trees.hashcat, large.large),
        *(fleet.fleet, far.far, first.first_cupy, first.first_opencl, trees.header_search),
    )
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(ALL)}")
    parser.add_argument("--repeats", type=int, default=5, help="of those that take seconds")
    parser.add_argument("--json", type=Path, help="write every sample here")
    given = parser.parse_args()
    if unknown := set(given.names) - set(ALL):
        parser.error(f"unknown benchmark {min(unknown)!r}")
    for package in compiled, compiled_daemon:  # as an installation has it
        compileall.compile_dir(package.__path__[0], quiet=1)
    rows = []
    for name in given.names or ALL:
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with scratch as folder, Lab(Path(folder), given.repeats) as lab:
            if not rows:
                print(lab.hardware)
            try:
                for row in ALL[name](lab):
                    print(row, flush=True)
                    rows.append(row._asdict())
                    if given.json:
                        results = {"hardware": lab.hardware, "rows": rows}
                        given.json.write_text(json.dumps(results))
            except UnavailableError as error:
                print(f"{name}: skipped, since {error}")


if __name__ == "__main__":
    main()
