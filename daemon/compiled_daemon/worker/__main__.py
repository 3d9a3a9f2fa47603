"""A worker's program: answers the daemon on standard input, which is a socket."""

from __future__ import annotations

import argparse
import os
import resource
import socket
from pathlib import Path

from compiled.base import libraries
from compiled.protocol import codec
from compiled.protocol import messages as m
from compiled_daemon.worker import confine
from compiled_daemon.worker.compiler import Compiler
from compiled_daemon.worker.messages import TO_WORKER, Probe


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("backend")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("library", type=os.fsencode)
    parser.add_argument("--background", action="store_true")
    parser.add_argument("--hide", type=Path, action="append", help="confine, and hide this")
    given = parser.parse_args()

    libraries.die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    confine.yield_to_hits()
    if given.background:
        confine.lower_priority()
    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    hidden = given.hide
    compiler = Compiler(given.backend, given.scratch, given.library)
    decoder = codec.Decoder(TO_WORKER, max_frame=1 << 31)
    while data := link.recv(1 << 20):
        decoder.feed(data)
        while frame := decoder.next():
            assert isinstance(frame.message, m.Message)
            # Before a client's first byte reaches the compiler. The device says where that lies.
            if hidden and (device := getattr(frame.message, "device", None)):
                confine.confine(given.scratch, device.files, hidden)
                hidden = None
            link.sendall(codec.encode(frame.id, compiler.answer(frame.message)))
            if frame.message == Probe(warm_up=True):
                compiler.warm_up()
    os._exit(0)  # some drivers hang or crash in their exit handlers


if __name__ == "__main__":
    main()
