"""A daemon that several accounts share. Every Linux has `nobody` and `daemon`."""

import contextlib
import grp
import json
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import compiled
from compiled_daemon.worker.confine import landlock_version
from tests.daemons import Wire
from tests.support import (
    kernel,
    other_pocl,
    require,
    require_compiler,
    require_of_kernel,
    require_root,
    wait_until,
    write,
)

# PyOpenCL's folder may lie where the accounts cannot look, and these sources do not need it.
HEAD = """
import json, os, compiled.compilers
type(compiled.compilers.get("opencl")).implied_options = lambda self, given: given
"""


@contextlib.contextmanager
def sharing(new_daemon, **variables):
    require_root()
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    group = grp.getgrgid(pwd.getpwnam("nobody").pw_gid).gr_name
    daemon = new_daemon(f'group = "{group}"', folder=folder, **variables)
    yield daemon
    daemon.close()
    shutil.rmtree(folder)


@pytest.fixture
def shared(new_daemon):
    with sharing(new_daemon) as daemon:
        yield daemon


def acting(daemon, account, code, **variables):
    """Run `code` as that account, with a `client`, and return its `result` or its error's class."""
    script = f"""{HEAD}
become({account!r})
os.chdir({str(daemon.folder)!r})
client, shapes = compiled.Client(fallback=False), compiled.shapes(["int32[1]"])
try:
{textwrap.indent(textwrap.dedent(code), "    ")}
except compiled.CompiledError as error:
    result = f"{{type(error).__name__}}: {{error}}"
print(json.dumps(result))
"""
    return json.loads(daemon.python(script, **variables))


@pytest.mark.slow
def test_what_a_user_made_is_served_to_no_other(shared, tmp_path):
    make = "result = client.get_or_make('key', lambda: b'{}').decode()"
    for account in "nobody", "daemon", "nobody":
        assert acting(shared, account, make.format(account)) == account
    assert shared.client.get_or_make("key", lambda: b"owner") == b"owner"
    assert acting(shared, "daemon", make.format("again")) == "daemon"
    served = [shared.client.get(each.digest) for each in shared.client.entries()]
    assert len(served) == 3 and [each.binary for each in served if each] == [b"owner"]
    assert shared.client.export_bundle(tmp_path / "bundle").binaries == 1


def test_what_a_user_wrote_without_a_lease_is_read_by_no_other(shared):
    """Inductor's entries take this way. They are pickles, which run code in their reader."""
    claim = {"type": "claim", "key": b"k" * 32, "maker": "inductor"}

    def ask(account, **message):
        os.seteuid(pwd.getpwnam(account).pw_uid)  # The daemon knows who has connected.
        try:
            wire = Wire(shared.socket)
        finally:
            os.seteuid(0)
        with wire:
            wire.send(1, claim=claim, **message)
            return wire.receive()[1].get("binary")

    shared.socket.chmod(0o666)
    ask("nobody", type="deliver", lease=0, value=b"pickle")
    read = [ask(account, type="read") for account in ("nobody", "daemon", "root")]
    assert read == [b"pickle", None, None]


def private(daemon, account, name, text):
    file = write(daemon.folder / account / name, text)
    for path in file, file.parent:
        shutil.chown(path, account)
        path.chmod(0o700)
    return file


BUILD = """
source = kernel("V", "#include <v.h>")
made = client.compile(source, "-I {0}", routine="by-{0}", context="c", export=False)
result = made.origin, made.log, made.digest
"""


def test_neither_sees_the_others_text(shared):
    private(shared, "nobody", "v.h", "#warning first-secret\n#define V 1")
    private(shared, "daemon", "v.h", "#warning second-secret\n#define V 2")
    made = acting(shared, "nobody", BUILD.format("nobody"))
    require("even a trivial program" not in made, "the driver cannot start in a guest's worker")
    _, log, digest = made
    assert "first-secret" in log
    assert "Permission denied" in acting(shared, "daemon", BUILD.format("nobody"))
    assert "first" not in acting(shared, "daemon", BUILD.format("daemon"))[1]
    code = f"""
        client.export_bundle("daemon/bundle")
        import zlib
        result = repr([
            client.entries(), client.entries(cache="program"), client.get({digest!r}),
            client.why(), client.stats(), client.prewarm_recorded(),
            zlib.decompressobj().decompress(open("daemon/bundle", "rb").read()[18:]),
        ])
    """
    seen = acting(shared, "daemon", code)
    assert "second-secret" in seen and "by-daemon" in seen
    assert not any(word in seen for word in ("first-secret", "by-nobody", digest))


@pytest.mark.slow
def test_identical_input_is_shared(shared):
    for account in "nobody", "daemon":
        private(shared, account, "v.h", "#warning same\n#define V 1")
    assert acting(shared, "nobody", BUILD.format("nobody"))[0] == "compiled"
    origin, log, _ = acting(shared, "daemon", BUILD.format("daemon"))
    assert (origin, "daemon/v.h" in log, "nobody" in log) == ("memory", True, False)


@pytest.mark.slow
def test_one_user_changes_nothing_for_another(shared):
    before = shared.client.compile_routine("axpy")
    code = f"""
        client.override_parameters("axpy", dict(GROUP_SIZE=2, WORK=2))
        client.pin("dot", shapes, kernel(1), [compiled.Launch("k", (1,))])
        client.record_runtime("axpy", shapes, 1, parameters=dict(WORK=8))
        from compiled.client import calls
        from compiled.protocol import messages
        client.run(calls.ask(messages.Report("refused", {before.digest!r}), messages.Done))
        result = client.compile_routine("axpy").parameters, len(client.pins())
    """
    assert acting(shared, "nobody", code) == [{"GROUP_SIZE": 2, "WORK": 2}, 1]
    code = """
        made = client.compile_routine("axpy", shapes=shapes, best=True)
        launches = client.compile_routine("dot", shapes=shapes).launches
        result = made.digest, made.origin, client.pins(), launches
    """
    assert acting(shared, "daemon", code) == [before.digest, "memory", [], []]
    for call in "clear()", "stop()", f"remove({before.digest!r})":
        assert acting(shared, "nobody", f"result = client.{call}").startswith("DeniedError")


@pytest.mark.slow
def test_users_import_brings_no_binary(shared):
    shared.client.override_parameters("axpy", {"GROUP_SIZE": 2, "WORK": 2})
    shared.client.compile(kernel(1, '#include "v.h"'), headers={"v.h": ""})
    shared.client.export_bundle(shared.folder / "bundle")
    shared.client.clear()
    shared.client.reset_parameters("axpy")
    code = (
        'made = client.import_bundle("bundle"); result = made.binaries, made.recipes, made.tuning'
    )
    assert acting(shared, "nobody", code) == [0, 0, 1]
    assert (shared.entry_files(), shared.client.get_parameters("axpy").source) == ([], "default")


@pytest.mark.slow
def test_nothing_from_a_user_reaches_outside_the_snapshot(shared):
    secret = private(shared, "root", "secret.h", "#error root-secret")
    attempts = {
        f'kernel(1), "-include {secret}"': {},
        'kernel(1), "-Xclang -load -Xclang /tmp/plugin.so"': {},
        f"kernel(1, '#include \"{secret}\"')": {},
        "kernel(2)": {"POCL_EXTRA_BUILD_FLAGS": f"-include {secret}"},
        "kernel(3)": {"POCL_BITCODE_FINALIZER": "/bin/false"},
    }
    for arguments, variables in attempts.items():
        said = acting(shared, "nobody", f"result = client.compile({arguments}).log", **variables)
        assert said.startswith("UnservableError") and "root-secret" not in said, arguments
    code = "result = [each.platform for each in client.devices('opencl')]"
    assert acting(shared, "nobody", code, OCL_ICD_VENDORS="/tmp/mine.so") == acting(
        shared, "nobody", code
    )


def test_daemon_reads_no_file_that_a_guest_chose(new_daemon):
    require_compiler("cuda")
    with sharing(new_daemon) as shared:
        note = private(shared, "root", "note.h", "#error for-the-owner")
        write(note.parent / "r/own.h", "#warning the-routines-own")
        texts = {"plain": '#include "own.h"', "computed": "#ifdef NAME\n#include NAME\n#endif"}
        config = "prewarm_on_start = false\n" + shared.config.read_text()
        for name, text in texts.items():
            source = write(note.parent / f"r/{name}.cu", text + "\n__global__ void k() {}")
            config += f'\n[[routine]]\nname = "{name}"\nbackend = "cuda"\nsources = ["{source}"]'
        write(shared.config, config)
        shared.restart()
        build = """
            def said(routine, option):
                try:
                    return client.compile_routine(routine, options=[option], arch="sm_80").log
                except compiled.CompiledError as error:
                    return f"refused: {{error}} {{error.log}}"
            result = [said(*each) for each in {!r}]
        """
        cases = [
            ("plain", "-DN=1"),
            ("plain", f"--pre-include={note}"),
            ("computed", f'-DNAME="{note}"'),
            ("computed", '-DNAME="../note.h"'),
        ]
        served, *refused = acting(shared, "nobody", build.format(cases))
        assert "the-routines-own" in served and not served.startswith("refused")
        for said in refused:
            assert said.startswith("refused") and "for-the-owner" not in said


def test_no_path_from_anothers_manifest_reaches_a_user(shared):
    require_compiler("cuda")
    common = write(shared.folder / "common.h", "#define N 1")
    hidden = private(shared, "nobody", "project-x.h", "#define N 2")
    build = """
        from compiled.protocol import files
        asked, look = [], files.look
        files.look = lambda path, *rest: asked.append(path.decode()) or look(path, *rest)
        source = '#define H "first.h"\\n#include H\\n__global__ void k(int *p) {{ *p = N; }}'
        built = client.compile(source, ["-I{}"], backend="cuda", arch="sm_80")
        result = built.origin, asked
    """

    def including(account, name, header):
        folder = write(shared.folder / name / "first.h", f'#include "{header}"').parent
        return acting(shared, account, build.format(folder))

    origin, asked = including("nobody", "a", hidden)
    assert origin == "compiled" and str(hidden) in asked
    origin, asked = including("daemon", "b", common)
    assert origin == "compiled" and str(hidden) not in asked
    assert including("nobody", "b", common)[0] == "memory"


@pytest.mark.slow
def test_worker_that_loaded_a_users_code_is_not_used_again(new_daemon):
    with sharing(new_daemon, OCL_ICD_VENDORS=other_pocl()) as shared:
        build = "result = client.compile({!r}, '-cl-std=CL3.0', export=False).origin"
        assert acting(shared, "nobody", build.format(kernel(1))) == "compiled"
        before = set(shared.workers())
        with_variable = kernel("counter++", "global int counter = 3;")
        assert acting(shared, "nobody", build.format(with_variable)) == "compiled"
        wait_until(lambda: len(before - set(shared.workers())) == 1)


@pytest.mark.slow
def test_shared_daemon_loads_no_compiler_that_a_user_installed(shared):
    library = private(shared, "nobody", "libnvrtc.so.13", "not what it claims to be")
    code = f"""
        from compiled.compilers import cuda
        from compiled.protocol.records import LoadedFile
        cuda.Cuda.find_library = lambda self: LoadedFile.at({bytes(library)!r})
        result = client.compile("", backend="cuda", arch="sm_80").origin
    """
    require_compiler("cuda")
    assert "neither root nor its owner installed it" in acting(shared, "nobody", code)


@pytest.mark.parametrize("export", [False, True])
def test_file_that_the_assembler_reads_is_left_to_the_caller(daemon, tmp_path, export):
    data = write(tmp_path / "data", "the-data")
    source = f'#define A ".inc"\nkernel void k() {{ __asm__(A "bin \\"{data}\\""); }}'
    with pytest.raises(compiled.UnservableError, match="inline assembly reads a file"):
        daemon.client.compile(source, export=export)
    with compiled.Client(daemon.socket) as falling_back:
        assert b"the-data" in falling_back.compile(source).binary


def test_confined_process_cannot_write_or_connect(daemon, tmp_path):
    require_of_kernel(landlock_version(), "this kernel has no Landlock")
    code = """
        import pathlib, socket
        from compiled_daemon.worker.confine import confine
        scratch, outside, daemon = map(pathlib.Path, sys.argv[1:])
        confine(scratch, [], [outside])
        (scratch / "mine").write_text("")
        link = socket.socket(socket.AF_UNIX)
        for act in (outside / "x").touch, lambda: link.connect(str(daemon)):
            try:
                act()
            except PermissionError:
                print("denied")
    """
    (tmp_path / "scratch").mkdir()
    assert (
        daemon.python(code, tmp_path / "scratch", daemon.folder, daemon.socket).split()
        == ["denied"] * 2
    )


def test_outsider_is_not_admitted(shared):
    code = "import os, socket; os.setgroups([]); os.setgid(2); os.setuid(2); "
    code += f"socket.socket(socket.AF_UNIX).connect({str(shared.socket)!r})"
    assert (
        b"PermissionError"
        in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
    )


@pytest.mark.slow
def test_clients_distrust_another_users_socket(new_daemon, c_program, tmp_path):
    require_root()
    daemon = new_daemon(start=False)
    impostor = daemon.script(
        """
        import socket
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(sys.argv[1])
        become("nobody")
        listener.listen()
        print(flush=True)
        print([listener.accept()[0].recv(99) for _ in range(2)])
        """,
        daemon.socket,
    )
    os.read(impostor.stdout.fileno(), 1)
    with pytest.raises(compiled.UnavailableError, match="another user"):
        daemon.client.compile(kernel(1))
    assert daemon.serve(c_program("builds.c"), write(tmp_path / "k", kernel(4))).stdout == "4\n"
    assert impostor.communicate()[0].strip() == "[b'', b'']"
