"""Frames to bytes and back, with no I/O.

A frame is a 32-bit big-endian length, then that many bytes: the msgpack array [id, message].
"""

from __future__ import annotations

import functools
import operator
import struct
from typing import Any, NamedTuple

import msgspec

from compiled.errors import ProtocolError, unknown
from compiled.protocol.messages import Message

MAX_FRAME = 512 << 20
_LENGTH = struct.Struct(">I")
_encoder = msgspec.msgpack.Encoder()
_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError)


class Frame(NamedTuple):
    """`message` is an error when the frame was whole and had an id, but its content was wrong."""

    id: int
    message: Message | ProtocolError


def encode(request_id: int, message: Message) -> bytearray:
    frame = bytearray(_LENGTH.size)
    _encoder.encode_into((request_id, message), frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def is_cut_short(data: memoryview) -> bool:
    """Whether the frame that `data` begins with goes on beyond it."""
    return len(data) < _LENGTH.size + int.from_bytes(data[: _LENGTH.size])


@functools.cache
def _frame_decoder(types: tuple[type[Message], ...]) -> msgspec.msgpack.Decoder[Any]:
    union = functools.reduce(operator.or_, types)
    return msgspec.msgpack.Decoder(tuple[int, union])  # type: ignore[valid-type]


class _Tagged(msgspec.Struct):
    type: str


class Decoder:
    """Takes bytes in any pieces and gives whole frames whose message is one of `types`."""

    def __init__(self, types: tuple[type[Message], ...], max_frame: int = MAX_FRAME) -> None:
        self.max_frame = max_frame
        self._types = types
        self._decoder = _frame_decoder(types)
        self._buffer: bytearray | memoryview = bytearray()

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def allow(self, max_frame: int) -> None:
        self.max_frame = max_frame

    def feed(self, data: bytes | bytearray | memoryview) -> None:
        """`data` must stay as it is until `next` gives None. Whole frames in it are not copied."""
        if self._buffer:
            self._keep().extend(data)
        else:
            self._buffer = memoryview(data)

    def _keep(self) -> bytearray:
        if not isinstance(self._buffer, bytearray):
            self._buffer = bytearray(self._buffer)
        return self._buffer

    def next(self) -> Frame | None:
        """The next frame, or None until it is whole. After a ProtocolError the stream is lost."""
        if len(self._buffer) < _LENGTH.size:
            self._keep()
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > self.max_frame:
            raise ProtocolError(
                f"a frame of {length} bytes is over the limit of {self.max_frame}",
                reason="too-large",
            )
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            self._keep()
            return None
        frame = None
        with memoryview(self._buffer) as whole, whole[_LENGTH.size : end] as body:
            try:
                frame = Frame(*self._decoder.decode(body))
            except _MALFORMED as error:
                wrong, problem = bytes(body), str(error)
        if isinstance(self._buffer, bytearray):
            del self._buffer[:end]
        else:
            self._buffer = self._buffer[end:]
        return frame or self._diagnose(wrong, problem)

    def _diagnose(self, body: bytes, problem: str) -> Frame:
        try:
            request_id, message = _envelope.decode(body)
        except _MALFORMED as error:
            if isinstance(error, RecursionError):
                raise ProtocolError("a frame is nested too deeply", reason="too-large") from None
            raise ProtocolError(f"a frame must be the msgpack [id, message]: {error}") from None
        known = [str(each.__struct_config__.tag) for each in self._types]
        try:
            tag = msgspec.msgpack.decode(message, type=_Tagged).type
        except _MALFORMED:
            return Frame(request_id, ProtocolError('a message must be a map with a "type"'))
        if tag not in known:
            text = unknown("message type", tag[:80], known)
            return Frame(request_id, ProtocolError(text, reason="unknown-type"))
        problem = problem.replace("$[1].", "").replace(" - at `$[1]`", "")
        return Frame(request_id, ProtocolError(f"bad {tag} message: {problem}"))
