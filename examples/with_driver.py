"""Run a command with a working OpenCL driver: python with_driver.py COMMAND...

The machine's own driver comes first. Without one, a CPU driver goes into this virtual environment.
"""

import os
import platform
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parent.parent / "pyproject.toml"
INTEL = ("intel-opencl-rt", "intel-cmplr-lib-rt")
INTEL_ICD = Path(sys.prefix, "intel-cpu.icd")
# Naming a file, not a folder, makes the loader leave out the driver that failed.
ONLY_INTEL = {"OCL_ICD_VENDORS": str(INTEL_ICD)}
CURE = (
    "No OpenCL driver works here. Install your GPU's driver, or a CPU driver from your system's "
    "packages (on Debian and Ubuntu: apt install pocl-opencl-icd), and try again."
)
# It launches too, because PoCL generates and links machine code only then.
PROBE = """
import sys, numpy as np, pyopencl as cl
try:
    device = next(each for platform in cl.get_platforms() for each in platform.get_devices())
except (cl.Error, StopIteration):
    sys.exit("error: there is no OpenCL device")
context = cl.Context([device])
queue, out = cl.CommandQueue(context), np.zeros(1, np.int32)
buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, out.nbytes)
program = cl.Program(context, "kernel void k(global int *out) { out[0] = 7; }").build()
program.k(queue, (1,), (1,), buffer)
cl.enqueue_copy(queue, out, buffer)
sys.exit(0 if out[0] == 7 else "error: a trivial kernel gave a wrong result")
"""


def say(text: str) -> None:
    print(text, file=sys.stderr)


def fault(variables: dict[str, str]) -> str:
    """Why a trivial kernel does not run, or nothing if it does. A driver may abort its process."""
    with tempfile.TemporaryDirectory(prefix="compiled-probe-") as cache:
        result = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", PROBE],
            env=os.environ | variables | {"POCL_CACHE_DIR": cache, "PYOPENCL_NO_CACHE": "1"},
            capture_output=True,
            text=True,
            errors="replace",
        )
    if result.returncode == 0:
        return ""
    lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
    errors = [line.partition("error: ")[2] for line in lines if "error: " in line]
    return errors[0] if errors else lines[-1]


def install(*requirements: str) -> bool:
    return subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *requirements]) == 0


def find_driver() -> dict[str, str]:
    """The environment variables that lead to a working driver."""
    if not (reason := fault({})):
        return {}
    if INTEL_ICD.exists() and not fault(ONLY_INTEL):
        say(f"Using Intel's CPU runtime, with OCL_ICD_VENDORS={INTEL_ICD}")
        return ONLY_INTEL
    if sys.prefix == sys.base_prefix:
        sys.exit(f"Cannot run a kernel: {reason}.\n{CURE}")

    say(f"Cannot run a kernel: {reason}. Installing the `pocl` extra, a CPU driver.")
    extra = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]["pocl"]
    if not (reason := fault({}) if install(*extra) else "pip could not install it"):
        return {}
    # That PoCL has LLVM 14, which refuses every source on a CPU that it does not know.
    say(f"The `pocl` extra does not work here: {reason}.")

    if platform.machine() == "x86_64":
        say("Installing Intel's CPU runtime instead, which takes about 700 MB.")
        if install(*INTEL):
            # The wheel's own ICD file names a path on the machine that built it.
            INTEL_ICD.write_text(f"{Path(sys.prefix, 'lib', 'libintelocl.so')}\n")
            if not (reason := fault(ONLY_INTEL)):
                say(f"Using Intel's CPU runtime, with OCL_ICD_VENDORS={INTEL_ICD}")
                return ONLY_INTEL
            say(f"Intel's CPU runtime does not work here: {reason}.")
    sys.exit(CURE)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | find_driver())
