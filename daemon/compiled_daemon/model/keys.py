"""How keys are made.

A device's *kind* is equal for devices that can share binaries. With the variables that steer the
compiler it gives the *compiler digest*, and that with a job's digest gives the binary's.
"""

from __future__ import annotations

import functools
import hashlib

import msgspec

from compiled import compilers
from compiled.compilers.interface import Environment
from compiled.compilers.job import Job
from compiled.protocol.records import Device

KEY_VERSION = 1


def digest_of(*fields: object) -> str:
    """Hashes the fields as msgpack, which never gives two different lists the same bytes."""
    return hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()


def hardware_name(device: Device) -> str:
    return device.architecture if compilers.get(device.backend).by_architecture else device.name


def with_kind(device: Device, number: str) -> Device:
    hardware = hardware_name(device), device.vendor, device.type, device.architecture, device.traits
    software = device.platform, device.platform_version, device.driver_version, device.version
    kind = digest_of(device.backend, hardware, software, device.driver)
    return msgspec.structs.replace(device, id=f"{device.backend}:{number}", kind=kind)


def compiler_digest(device: Device, steering: Environment) -> str:
    return digest_of(KEY_VERSION, device.kind, steering)


def job_digest(job: Job) -> str:
    """For an observed job, this leaves out the headers and where they lie. A manifest adds them."""
    if not (observed := job.observed):
        return digest_of(job)
    folders = (b"",) * len(observed.folders)
    bare = msgspec.structs.replace(observed, folders=folders, answers={}, name=b"")
    return digest_of(msgspec.structs.replace(job, observed=bare))


@functools.lru_cache(maxsize=1024)
def binary_digest(compiler: str, job: str) -> str:
    return hashlib.sha256(f"{compiler} {job}".encode()).hexdigest()
