"""What a release wrote opens whole. `record.py` made the files of version-1."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import msgpack
import msgspec
import pytest

import compiled
from compiled.protocol import codec
from compiled.protocol import messages as m
from compiled.protocol.records import Device
from compiled_daemon.model.keys import with_kind
from compiled_daemon.store import entry_file as entries
from compiled_daemon.store.remote import seal
from tests.release import cases
from tests.servers import Redis
from tests.support import require_compiler

FIXTURES = Path(__file__).parent / "version-1"
DIGESTS = json.loads((FIXTURES / "digests.json").read_text())
STORED = sorted(FIXTURES.glob("store/binaries/*/*"))


def assert_holds_everything(daemon, tmp_path):
    client = daemon.client
    assert {each.digest for each in client.entries()} == {file.name for file in STORED}
    for file in STORED:
        assert client.get(file.name).binary in file.read_bytes()
    template = client.get(DIGESTS["cases"]["cuda"]["binary"])
    assert template.lowered_names == {"fill<int>": "_Z4fillIiEvPT_"}
    assert b".entry _Z4fillIiEvPT_" in template.binary
    assert client.has(routine="one") and client.has(routine="mine")
    stored = {(e.kernel, e.source): e.parameters for e in client.list_parameters()}
    assert stored["axpy", "override"] == cases.PARAMETERS
    assert stored["Copy", "imported"] == {"DIMX": 8, "DIMY": 4}
    (pin,) = client.pins()
    assert (pin.routine, pin.launches) == ("mine", (compiled.Launch("k", (1,)),))
    again = client.export_bundle(tmp_path / "again")
    assert (again.binaries, again.tuning, again.runtimes, again.pins) == (len(STORED), 2, 3, 1)
    return again


def test_store_and_databases_open_whole(new_daemon, tmp_path):
    daemon = new_daemon("rebuild_on_upgrade = false", start=False)
    shutil.copytree(FIXTURES / "store", daemon.cache)
    assert_holds_everything(daemon.start(), tmp_path)
    assert daemon.stats()["problems"] == []
    # The recipes belong to the user who recorded them, and only the owner's prewarm takes all.
    for name in "cuda", "hip":
        require_compiler(name)
    statuses = [each.status for each in daemon.client.prewarm_recorded()]
    assert len(statuses) == len(STORED) and set(statuses) <= {"compiled", "cached"}


def test_bundle_imports_whole(new_daemon, tmp_path):
    daemon = new_daemon("rebuild_on_upgrade = false")
    assert daemon.client.import_bundle(FIXTURES / "warm.bundle").binaries == len(STORED)
    assert assert_holds_everything(daemon, tmp_path).recipes == len(STORED)


def test_entry_keeps_its_launch_code():
    digest = DIGESTS["cases"]["plain"]["binary"]
    entry = entries.decode((FIXTURES / "store/binaries" / digest[:2] / digest).read_bytes(), digest)
    ((path, code),) = entry.files.items()
    assert path.endswith("/k/1-1-1-goffs0-smallgrid/k.so") and code.startswith(b"\x7fELF")


def test_redis_values_are_genuine(new_daemon, keep, tmp_path):
    values = msgpack.unpackb((FIXTURES / "redis.msgpack").read_bytes(), strict_map_key=False)
    digest = DIGESTS["cases"]["cuda"]["binary"]
    key = f"compiled:1:entry:{digest}"
    entry = entries.decode(seal.unseal(cases.SECRET.encode(), key, values[key]), digest)
    assert b".entry _Z4fillIiEvPT_" in entry.binary

    redis = keep(Redis(tmp_path))
    for field, value in values["compiled:1:tuning:all"].items():
        redis.call("HSET", "compiled:1:tuning:all", field, value)
    daemon = new_daemon(f'[remote]\nurl = "{redis.url}"', COMPILED_REMOTE_SECRET=cases.SECRET)
    pulled = daemon.client.pull_tuning()
    assert (pulled.tuning, pulled.runtimes, pulled.warnings) == (1, 3, ())


def holds(new, old):
    """Whether `new` has all that `old` has. Maps may have gained keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(
    ("name", "types"), [("to_daemon", m.TO_DAEMON), ("to_client", m.TO_CLIENT)]
)
def test_recorded_frames_mean_the_same(name, types):
    stream, count = (FIXTURES / f"{name}.frames").read_bytes(), 0
    decoder = codec.Decoder(types)
    decoder.feed(stream)
    while frame := decoder.next():
        end = 4 + int.from_bytes(stream[:4])
        old, new = (
            msgpack.unpackb(bytes(each[4:]), strict_map_key=False)
            for each in (stream[:end], codec.encode(*frame))
        )
        assert holds(new, old), old
        stream, count = stream[end:], count + 1
    assert count > 20 and not stream


def test_every_message_keeps_its_tag_and_fields():
    now = {
        each.__struct_config__.tag: each.__struct_encode_fields__
        for each in m.TO_DAEMON + m.TO_CLIENT
    }
    for tag, fields in json.loads((FIXTURES / "messages.json").read_text()).items():
        assert set(fields.split()) <= set(now[tag]), tag


def binary_digest(kind, steering, job):
    """A key of version 1, worked out with none of the package's code."""
    compiler = hashlib.sha256(msgpack.packb([1, kind, steering])).hexdigest()
    return hashlib.sha256(f"{compiler} {job}".encode()).hexdigest()


def test_device_keeps_its_kind():
    recorded = DIGESTS["device"]
    as_bytes = {"library": b"", "files": [], "kind": ""}
    assert with_kind(msgspec.convert(recorded | as_bytes, Device), "0").kind == recorded["kind"]
    plain = DIGESTS["cases"]["plain"]
    assert binary_digest(recorded["kind"], [], plain["job"]) == plain["binary"]


# A source with __FILE__ is observed today. test_side_by_side shows that its old entry is a hit.
@pytest.mark.parametrize(
    "name",
    [n for n, c in cases.CASES.items() if "backend" not in c.arguments and n != "file macro"],
)
def test_program_keeps_its_key(daemon, name):
    """The driver may be another than the fixtures', so the key is worked out for this one."""
    case = cases.CASES[name]
    cases.write_headers()
    steering = [f"{variable}={value}".encode() for variable, value in case.variables.items()]
    kind = daemon.client.devices("opencl")[0].kind
    expected = binary_digest(kind, steering, DIGESTS["cases"][name]["job"])
    assert cases.build(daemon.client, case, os.environ).digest == expected
