"""The wire, seen from a client that shares no code with the daemon."""

import msgpack
import pytest

from tests.daemons import Wire
from tests.support import kernel, slow


def test_pipelined_requests_are_answered_as_they_finish(daemon):
    with Wire(daemon.socket) as wire:
        assert (wire.welcome["type"], wire.welcome["version"]) == ("welcome", 1)
        wire.send(7, type="build", source=slow(1).encode(), from_the_future=True)
        wire.send(8, type="getstats")
        replies = [wire.receive(), wire.receive()]
    assert [(each[0], each[1]["type"]) for each in replies] == [(8, "stats"), (7, "built")]


def test_daemon_names_the_files_that_it_needs(daemon):
    with Wire(daemon.socket) as wire:
        source = kernel("V", "#include <v.h>").encode()
        wire.send(1, type="build", source=source, options=b"-I /client/only")
        _, question = wire.receive()
        assert question["paths"] == [b"./v.h", b"/client/only/v.h"]
        files = [None, {"content": b"#define V 1"}]
        wire.send(1, type="files", serial=question["serial"], files=files)
        assert wire.receive()[1]["origin"] == "compiled"


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ({"type": "biuld"}, "did you mean 'build'"),
        ({"type": "build", "source": 5}, "source"),
        ({"type": "build"}, "needs a source"),
        ({"type": "list", "query": {"digest": "../x"}}, "hexadecimal"),
        ({"type": "build", "routine": "gemmm"}, "did you mean 'gemm'"),
        ({"type": "hello", "version": 1}, "only once"),
        ({}, '"type"'),
    ],
)
def test_bad_message_gets_an_error_and_the_connection_lives(daemon, message, text):
    with Wire(daemon.socket) as wire:
        wire.send(3, **message)
        request_id, reply = wire.receive()
        assert (request_id, reply["type"]) == (3, "failure")
        assert text in reply["message"]
        wire.send(4, type="getstats")
        assert wire.receive()[1]["type"] == "stats"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
        (b"\0\0\0\1\xc1", "msgpack"),
        (msgpack.packb([0, {"type": "hello", "version": 99}]), "protocol 99"),
        (msgpack.packb([1, {"type": "getstats"}]), "must be hello"),
    ],
)
def test_bad_greeting_is_told_why(daemon, data, text):
    with Wire(daemon.socket, hello=False) as wire:
        (wire.send_frame if data[0] == 0x92 else wire.socket.sendall)(data)
        assert text in wire.receive()[1]["message"]
        assert wire.receive() is None
    assert daemon.stats()
