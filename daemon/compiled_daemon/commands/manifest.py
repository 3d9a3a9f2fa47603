"""What a command depended on and what it left, as its entry's manifest."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import stat
import zlib
from pathlib import Path

import msgspec

from compiled.errors import RequestError, UnservableError
from compiled_daemon.commands import probes
from compiled_daemon.commands.folder_names import can_read_its_folder
from compiled_daemon.commands.options import SHELL_EXPANDS, refusal
from compiled_daemon.commands.probes import Findings
from compiled_daemon.commands.request import STAND_INS, Request
from compiled_daemon.commands.trace import Trace, changed
from compiled_daemon.model.keys import digest_of

# These say where temporary files go and how many jobs may run, and PWD is the request's concern.
_WITHOUT_EFFECT = {b"TMPDIR", b"TMP", b"TEMP", b"MAKEFLAGS", b"PWD"}
_SEARCH_PATHS = {b"PATH", b"LD_LIBRARY_PATH"}  # nvcc extends these, and puts them in no command.
_LONGEST_TEXT, _LONGEST_TRACE = 16 << 20, 256 << 20


class Manifest(msgspec.Struct, frozen=True):
    """It is stored, so its fields keep their names. Its paths and texts are in their general
    form."""

    probes: bytes
    variables: tuple[bytes, ...]  # their names
    is_native: bool
    findings: str  # the digest of what these three gave
    marks: bytes  # a checksum of one byte for each, only to say what differs
    written: tuple[tuple[bytes, int, bytes], ...]  # as in a reply
    printed: bytes
    log: bytes
    folders: tuple[bytes, ...]  # the first build's generated ones

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)


@functools.lru_cache(maxsize=8)
def decode(content: bytes) -> Manifest:
    return msgspec.msgpack.decode(zlib.decompress(content), type=Manifest)


@functools.cache
def _processor() -> list[str]:
    """All that `-march=native` goes by. The caller is on this machine too."""
    facts = r"(?m)^(?:vendor_id|cpu family|model|stepping|cache size|flags|Features|CPU \w+)\s*:.*"
    return sorted(set(re.findall(facts, Path("/proc/cpuinfo").read_text(errors="replace"))))


def _facts(
    request: Request,
    answers: probes.Answers,
    contents: list[bytes],
    variables: tuple[bytes, ...],
    is_native: bool,
) -> list[object]:
    """Returns one for each probe, then one for each variable, and one for the processor."""
    texts = request.general(answers.texts).split(b"\0")
    values = (request.variables.get(name) for name in variables)
    return [
        *probes.facts(answers, contents, texts),
        *(each and request.general(each) for each in values),
        _processor() if is_native else None,
    ]


def _marks(facts: list[object]) -> bytes:
    return bytes(zlib.crc32(msgspec.msgpack.encode(each)) & 0xFF for each in facts)


async def difference(manifest: Manifest, request: Request, findings: Findings) -> str:
    """Names what is not as the build found it. Returns nothing if the manifest holds."""
    asked = request.own(manifest.probes)
    answers = await probes.ask(request.caller, asked)
    values = tuple(map(request.variables.get, manifest.variables))
    state = request.caller.uid, manifest.findings, request.folders, values
    if (seen := (state, hashlib.blake2b(answers.content).digest())) in findings.held:
        return ""
    try:
        contents = await findings.contents(request.caller, asked, answers)
    except UnservableError as error:
        return error.message
    facts = _facts(request, answers, contents, manifest.variables, manifest.is_native)
    if digest_of(facts) == manifest.findings:
        if findings.are_certain(request.caller, answers):
            findings.held[seen] = True
        return ""
    names = [each[1:] for each in asked.split(b"\0")[:-1]]
    names += [*(b"the variable " + each for each in manifest.variables), b"the processor"]
    marks = zip(names, manifest.marks, _marks(facts), strict=True)
    name = next((name for name, old, new in marks if old != new), b"an input")
    return f"{name.decode(errors='replace')} differs"


async def _read(request: Request, path: bytes, most: int = _LONGEST_TEXT) -> bytes:
    content = bytearray()
    try:
        async for piece in request.caller.pieces(path):
            content += piece
            if len(content) > most:
                raise refusal(f"{os.fsdecode(os.path.basename(path))} is too large", "too-large")
    except RequestError as error:
        raise refusal(
            f"{os.fsdecode(path)} cannot be read: {error.message}", "unobservable"
        ) from None
    return bytes(content)


async def _outputs(request: Request, trace: Trace) -> list[tuple[bytes, int, int]]:
    """Returns the path, mode and size of the main output, and then of the depfile if there is
    one."""
    options = request.options
    found = (await probes.ask(request.caller, probes.joined(b"r" + e for e in trace.written))).found
    left = {
        p: (mode, probes.STAMP.unpack(stamp)[2])
        for p, (stamp, mode, _) in zip(trace.written, found, strict=True)
        if mode
    }
    depfiles = [
        path
        for path in left
        if options.has("-MD", "-MMD")
        and (
            os.fsdecode(path) == options.last("-MF") if options.has("-MF") else path.endswith(b".d")
        )
    ]
    paths = [*(each for each in left if each not in depfiles), *depfiles]
    is_as_asked = paths and os.fsdecode(paths[0]) == (options.last("-o") or os.fsdecode(paths[0]))
    wanted = 1 + options.has("-MD", "-MMD")
    if not (
        is_as_asked
        and len(paths) == wanted == 1 + len(depfiles)
        and all(stat.S_ISREG(m) for m, _ in left.values())
    ):
        names = ", ".join(map(os.fsdecode, paths)) or "no file"
        raise refusal(
            f"the build wrote {names}, and only one output with its depfile is served", "outputs"
        )
    return [(each, *left[each]) for each in paths]


def _check_not_expanded(request: Request, variables: tuple[bytes, ...]) -> None:
    """nvcc copies variables such as INCLUDES into the commands that it gives to a shell."""
    for name in sorted(set(variables) - _SEARCH_PATHS) if request.options.is_nvcc else ():
        if SHELL_EXPANDS.search(os.fsdecode(request.variables.get(name, b""))):
            text = f"nvcc may have had a shell expand the $, ` or ~ in {os.fsdecode(name)}"
            raise refusal(text, "unobservable")


def _as_traced(stamp: bytes, mode: int) -> bytes:
    if stat.S_ISREG(mode):
        return b"%d,%d,%d,%d,%d" % probes.STAMP.unpack(stamp)
    return b"d" if stat.S_ISDIR(mode) else b"-" if mode <= 1 else b"o"


async def of_run(request: Request, run: bytes, findings: Findings) -> tuple[Manifest, bool, int]:
    """Returns the manifest of the build in the folder `run`, whether it is tied to its generated
    folder, and the size of its main output. Raises UnservableError if it must not be stored."""
    caller = request.caller
    trace = Trace(await _read(request, run + b"/trace", _LONGEST_TRACE))
    trace.check(request.hashed)
    outputs = await _outputs(request, trace)
    lookups = trace.lookups()
    for each in request.working_folders():
        lookups.pop(b"r" + each, None)
    if os.path.isabs(request.source) and not any(
        each.startswith(b"e") and each[1:2] != b"/" for each in lookups
    ):
        lookups.pop(b"p.", None)
    ordered = sorted(lookups, key=request.general)  # Tools that run side by side have no order.
    asked = probes.joined(ordered)
    if STAND_INS.search(asked):
        raise refusal("a path holds a control character", "unobservable")
    answers = await probes.ask(caller, asked)
    contents = await findings.contents(caller, asked, answers)
    # Each file must be as the compiler found it, and still so after it has been hashed.
    for probe, (stamp, mode, _) in zip(
        ordered, (await probes.ask(caller, asked)).found, strict=True
    ):
        if lookups[probe] != _as_traced(stamp, mode):
            raise changed(probe[1:])
    files = [probe[1:] for probe, content in zip(ordered, contents, strict=True) if content]
    is_tied = bool(request.folders) and await can_read_its_folder(request, trace, files)

    printed, log = [await _read(request, run + name) for name in (b"/stdout", b"/stderr")]
    texts = [b"", *[await _read(request, path) for path, _, _ in outputs[1:]]]
    if request.folders and any(map(STAND_INS.search, (printed, log, *texts))):
        raise refusal("the compiler printed a control character", "outputs")
    if request.free_output and request.free_output in printed + log:
        raise refusal("the compiler printed the name of its output", "outputs")
    variables = tuple(sorted(set(trace.names(b"v")) - _WITHOUT_EFFECT))
    _check_not_expanded(request, variables)
    facts = _facts(request, answers, contents, variables, trace.is_native)
    manifest = Manifest(
        probes=request.general(asked),
        variables=variables,
        is_native=trace.is_native,
        findings=digest_of(facts),
        marks=_marks(facts),
        written=tuple(
            (request.general_path(path), mode & 0o100 and 1, request.general(text))
            for (path, mode, _), text in zip(outputs, texts, strict=True)
        ),
        printed=request.general(printed),
        log=request.general(log),
        folders=request.folders,
    )
    return manifest, is_tied, outputs[0][2]
