"""Coverage-guided fuzzing, outside CI: python -m tests.fuzz codec|scanner [libFuzzer flags].

It needs `pip install atheris`. The scanner's oracle is a real preprocessor (`cpp`): for a sample of
inputs, each file that it opens must have been named.
"""

import contextlib
import os
import struct
import subprocess
import sys
import tempfile
import zlib

import atheris

with atheris.instrument_imports(include=["compiled"]):
    from compiled.compilers import scan
    from compiled.errors import ProtocolError
    from compiled.protocol import codec, messages

PIECES = [
    *(
        b"#",
        b"%:",
        b"include",
        b"#include ",
        b'"a"',
        b"<b>",
        b"a",
        b" ",
        b"\t",
        b"\n",
        b"\n",
        b"\r",
    ),
    *(b"\\", b"\\\n", b"/*", b"*/", b"//", b'"', b"'", b"<", b">", b"\0", b"\f", b"\xef\xbb\xbf"),
    *(b"#if 0\n", b"#endif\n", b"#define X ", b"X", b'R"(', b')"', b"1", b"??", b"=", b"/"),
]
WORDS = [b"\x92\x01\x83\xa4type", b"\xa5build", b"\xa6source", b"\xa6device", b"\xa5files"]


def fuzz_codec(data):
    decoder = codec.Decoder(messages.TO_DAEMON)
    body = b"".join(WORDS[byte - 0xD4] if 0xD4 <= byte <= 0xD8 else bytes([byte]) for byte in data)
    decoder.feed(struct.pack(">I", len(body)) + body)
    with contextlib.suppress(ProtocolError):
        request_id, message = decoder.next()
        assert decoder.buffered == 0
        if isinstance(message, messages.Message) and 0 <= request_id < 1 << 64:
            decoder.feed(codec.encode(request_id, message))
            assert repr(decoder.next().message) == repr(message)


def fuzz_scanner(data):
    scan.scan(data)
    text = b"".join(PIECES[byte % len(PIECES)] for byte in data[:24])
    found = scan.scan(text)
    if found.obstacle is None and b"include" in text and zlib.crc32(text) % 8 == 0:
        output = subprocess.run(["cpp", "-P", "-w", "-I.", "-"], input=text, capture_output=True)
        opened = {name for name in (b"a", b"b") if b"opened_" + name in output.stdout}
        assert opened <= {each.name for each in found.includes}, text


if __name__ == "__main__":
    target = {"codec": fuzz_codec, "scanner": fuzz_scanner}[sys.argv.pop(1)]
    os.chdir(tempfile.mkdtemp())
    for name in "ab":
        with open(name, "w") as file:
            file.write(f"opened_{name}\n")
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
