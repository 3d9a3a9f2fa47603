"""Learns which programs CLBlast builds for a device, without building any.

A loader passes each call to the table of functions that its object begins with. So CLBlastFillCache
is handed a stand-in device, whose table answers queries from the real one and only notes builds.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

from compiled.errors import RequestError
from compiled.protocol.records import PRECISIONS

_SLOTS = 256
_GET_DEVICE_INFO = 3
_QUERY = c_uint32, c_size_t, c_void_p, c_void_p
_PROGRAM_NUM_DEVICES, _PROGRAM_BINARY_SIZES = 0x1162, 0x1165
_kept: list[object] = []  # CLBlast's caches hold on to the stand-ins


class Learned(NamedTuple):
    routine: str
    precision: str
    source: bytes
    options: bytes


def _answer(data: Any, size: int, value: int | None, size_out: int | None) -> int:
    if value:
        ctypes.memmove(value, ctypes.byref(data), min(size, ctypes.sizeof(data)))
    if size_out:
        c_size_t.from_address(size_out).value = ctypes.sizeof(data)
    return 0


class _StandIn:
    """One object that plays the device, the context, the queue and every program."""

    def __init__(self, device: int) -> None:
        self.builds: list[tuple[bytes, bytes]] = []
        self._source = b""
        self._functions: list[Any] = []
        self._table = (c_void_p * _SLOTS)()
        self._object = c_void_p(ctypes.addressof(self._table))
        self.handle = ctypes.addressof(self._object)
        real_table = ctypes.cast(device, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
        device_info = ctypes.CFUNCTYPE(c_int32, c_void_p, *_QUERY)(real_table[_GET_DEVICE_INFO])

        self._serve(range(_SLOTS), lambda: 0, c_int32)  # retain, release and the like
        self._serve(
            [_GET_DEVICE_INFO], lambda _, *q: device_info(device, *q), c_int32, c_void_p, *_QUERY
        )
        self._serve([4], self._create, c_void_p, *[c_void_p] * 6)  # clCreateContext
        self._serve([9, 123], self._create, c_void_p, *[c_void_p] * 4)  # clCreateCommandQueue
        self._serve([12], self._queue_info, c_int32, c_void_p, *_QUERY)
        self._serve([26], self._with_source, c_void_p, c_void_p, c_uint32, *[c_void_p] * 3)
        self._serve([27], self._with_binary, c_void_p, *[c_void_p] * 7)
        self._serve([30], self._build, c_int32, c_void_p, c_uint32, c_void_p, c_char_p)
        self._serve([32], self._program_info, c_int32, c_void_p, *_QUERY)

    def _serve(self, slots: Any, function: Callable[..., Any], *types: Any) -> None:
        self._functions.append(ctypes.CFUNCTYPE(*types)(function))
        for slot in slots:
            self._table[slot] = ctypes.cast(self._functions[-1], c_void_p)

    def _create(self, *arguments: int | None) -> int:
        _answer(c_int32(0), 4, arguments[-1], None)  # the last one takes the status
        return self.handle

    def _queue_info(self, _: int, name: int, size: int, value: int, size_out: int) -> int:
        return _answer(c_void_p(self.handle), size, value, size_out)  # its context or device

    def _with_source(self, _: int, count: int, strings: int, lengths: int, status: int) -> int:
        parts = (c_void_p * count).from_address(strings)
        sizes = (c_size_t * count).from_address(lengths) if lengths else [0] * count
        self._source = b"".join(map(ctypes.string_at, parts, (size or -1 for size in sizes)))
        return self._create(status)

    def _with_binary(self, *arguments: int | None) -> int:
        self._source = b""
        self._create(arguments[-2])
        return self._create(arguments[-1])

    def _build(self, _: int, count: int, devices: int, options: bytes | None) -> int:
        if self._source:
            self.builds.append((self._source, options or b""))
        return 0

    def _program_info(self, _: int, name: int, size: int, value: int, size_out: int) -> int:
        if name in (_PROGRAM_NUM_DEVICES, _PROGRAM_BINARY_SIZES):
            one = c_uint32(1) if name == _PROGRAM_NUM_DEVICES else c_size_t(1)
            _answer(one, size, value, size_out)
        return 0


def learn(device: int, build_options: bytes | None) -> list[Learned]:
    """`device` is a cl_device_id, and `build_options` the caller's CLBLAST_BUILD_OPTIONS."""
    try:
        library = ctypes.CDLL("libclblast.so.1")
    except OSError as error:
        raise RequestError(
            f"cannot load CLBlast: {error}; install it, or add its folder to LD_LIBRARY_PATH"
        ) from None
    os.environb.pop(b"CLBLAST_BUILD_OPTIONS", None)
    if build_options is not None:
        os.environb[b"CLBLAST_BUILD_OPTIONS"] = build_options
    stand_in = _StandIn(device)
    _kept.append(stand_in)
    status = library.CLBlastFillCache(c_void_p(stand_in.handle))
    library.CLBlastClearCache()
    if status:
        raise RequestError(f"CLBlastFillCache failed with status {status}")
    builds, stand_in.builds = stand_in.builds, []
    return [_named(*each) for each in dict.fromkeys(builds)]


def _named(source: bytes, options: bytes) -> Learned:
    match = re.match(rb"#define PRECISION (\d+)\s+#define ROUTINE_(\w+)", source)
    if not match:
        return Learned("clblast", "", source, options)
    precision = next((name for name, n in PRECISIONS.items() if n == int(match[1])), "")
    return Learned(f"clblast/{match[2].decode()}", precision, source, options)
