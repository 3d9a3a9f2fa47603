"""rtc_callers WAY SOURCE NAME OPTION...: compiles as a Python program does, and prints the result.

It imports nothing of ours, and has no use for a GPU.
"""

import ctypes
import hashlib
import os
import sys

EXPRESSIONS = [each for each in os.environ.get("EXPRESSIONS", "").split(";") if each]


def with_ctypes(source, name, options):
    nvrtc = ctypes.CDLL(os.environ["NVRTC"])
    program, lowered, results = ctypes.c_void_p(), ctypes.c_char_p(), []
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, name, 0, None, None)
    results += (nvrtc.nvrtcAddNameExpression(program, each.encode()) for each in EXPRESSIONS)
    listed = (ctypes.c_char_p * len(options))(*options)
    results.append(nvrtc.nvrtcCompileProgram(program, len(options), listed))
    for kind in "CUBIN", "PTX", "LTOIR", "ProgramLog":
        size = ctypes.c_size_t()
        results.append(nvrtc[f"nvrtcGet{kind}Size"](program, ctypes.byref(size)))
        data = ctypes.create_string_buffer(size.value + 1)
        results += nvrtc[f"nvrtcGet{kind}"](program, data), data.raw
    for each in EXPRESSIONS:
        results.append(nvrtc.nvrtcGetLoweredName(program, each.encode(), ctypes.byref(lowered)))
        results.append(lowered.value)
    return [*results, nvrtc.nvrtcDestroyProgram(ctypes.byref(program))]


def with_bindings(source, name, options):
    from cuda.bindings import nvrtc

    _, program = nvrtc.nvrtcCreateProgram(source, name, 0, [], [])
    results = [nvrtc.nvrtcAddNameExpression(program, each.encode()) for each in EXPRESSIONS]
    results.append(nvrtc.nvrtcCompileProgram(program, len(options), options))
    for kind in "CUBIN", "PTX", "LTOIR", "ProgramLog":
        status, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        data = bytearray(size + 1)
        results += status, getattr(nvrtc, f"nvrtcGet{kind}")(program, data), bytes(data)
    results += (nvrtc.nvrtcGetLoweredName(program, each.encode()) for each in EXPRESSIONS)
    return [*results, nvrtc.nvrtcDestroyProgram(program)]


def with_cupy(source, name, options):
    from cupy.cuda.compiler import CompileException, _NVRTCProgram

    program = _NVRTCProgram(
        source.decode(), name.decode(), name_expressions=EXPRESSIONS, method="cubin"
    )
    try:
        return program.compile(tuple(map(bytes.decode, options)), sys.stdout)
    except CompileException as error:
        return [str(error)]


if __name__ == "__main__":
    source, name, *options = map(os.fsencode, sys.argv[2:])
    for result in globals()[f"with_{sys.argv[1]}"](source, name, options):
        is_long = isinstance(result, bytes) and len(result) > 400
        print(hashlib.sha256(result).hexdigest() if is_long else result)
