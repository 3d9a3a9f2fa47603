"""Lists NVIDIA's GPUs through the driver."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int
from typing import NamedTuple

_CAPABILITY = 75, 76  # the attributes for the major and the minor number
_PLACE = 50, 33, 34  # those for the PCI domain, bus and device


class Gpu(NamedTuple):
    name: str
    architecture: str
    slot: str


def present() -> list[Gpu]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(byref(count)):
        return []
    return [_describe(driver, index) for index in range(count.value)]


def _describe(driver: ctypes.CDLL, index: int) -> Gpu:
    device, name = c_int(), ctypes.create_string_buffer(256)
    driver.cuDeviceGet(byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)

    def attribute(number: int) -> str:
        value = c_int()
        driver.cuDeviceGetAttribute(byref(value), number, device)
        return str(value.value)

    architecture = "sm_" + "".join(map(attribute, _CAPABILITY))
    return Gpu(name.value.decode(), architecture, "pci-" + "-".join(map(attribute, _PLACE)))
