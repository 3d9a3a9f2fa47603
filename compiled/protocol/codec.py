"""Frames to bytes and back, with no I/O, and with each message checked and in its class."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import msgspec

from compiled.errors import ProtocolError, unknown
from compiled.protocol.frames import LENGTH, Fields, Reader
from compiled.protocol.frames import MAX_FRAME as MAX_FRAME
from compiled.protocol.messages import Message

_encoder = msgspec.msgpack.Encoder()
_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError)


class Frame(NamedTuple):
    """`message` is an error when the frame was whole and had an id, but its content was wrong."""

    id: int
    message: Message | ProtocolError


def encode(request_id: int, message: Message) -> bytearray:
    frame = bytearray(LENGTH.size)
    _encoder.encode_into((request_id, message), frame, LENGTH.size)
    LENGTH.pack_into(frame, 0, len(frame) - LENGTH.size)
    return frame


def from_fields(fields: Fields, types: tuple[type[Message], ...]) -> Message:
    """Returns the message that a map stands for. Raises ProtocolError unless it is of `types`."""
    tag, known = fields["type"], _by_tag(types)
    if tag not in known:
        raise _unknown_type(tag, types)
    try:
        return msgspec.convert(fields, known[tag], builtin_types=(bytes,))
    except msgspec.ValidationError as error:
        raise ProtocolError(f"bad {tag} message: {error}") from None


@functools.cache
def _by_tag(types: tuple[type[Message], ...]) -> dict[str, type[Message]]:
    return {str(each.__struct_config__.tag): each for each in types}


def _unknown_type(tag: str, types: tuple[type[Message], ...]) -> ProtocolError:
    return ProtocolError(unknown("message type", tag[:80], _by_tag(types)), reason="unknown-type")


@functools.cache
def _frame_decoder(types: tuple[type[Message], ...]) -> msgspec.msgpack.Decoder[Any]:
    union = functools.reduce(operator.or_, types)
    return msgspec.msgpack.Decoder(tuple[int, union])  # type: ignore[valid-type]


class _Tagged(msgspec.Struct):
    type: str


class Decoder(Reader[Frame]):
    """Takes bytes in any pieces and gives whole frames whose message is one of `types`."""

    def __init__(self, types: tuple[type[Message], ...], max_frame: int = MAX_FRAME) -> None:
        super().__init__(max_frame)
        self._types = types
        self._decoder = _frame_decoder(types)

    def parse(self, body: memoryview) -> Frame:
        try:
            return Frame(*self._decoder.decode(body))
        except _MALFORMED as error:
            problem = str(error)
        return self._diagnose(bytes(body), problem)

    def _diagnose(self, body: bytes, problem: str) -> Frame:
        try:
            request_id, message = _envelope.decode(body)
        except _MALFORMED as error:
            if isinstance(error, RecursionError):
                raise ProtocolError("a frame is nested too deeply", reason="too-large") from None
            raise ProtocolError(f"a frame must be the msgpack [id, message]: {error}") from None
        try:
            tag = msgspec.msgpack.decode(message, type=_Tagged).type
        except _MALFORMED:
            return Frame(request_id, ProtocolError('a message must be a map with a "type"'))
        if tag not in _by_tag(self._types):
            return Frame(request_id, _unknown_type(tag, self._types))
        problem = problem.replace("$[1].", "").replace(" - at `$[1]`", "")
        return Frame(request_id, ProtocolError(f"bad {tag} message: {problem}"))
