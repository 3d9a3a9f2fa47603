import contextlib
import struct

from hypothesis import given
from hypothesis import strategies as st

from compiled.errors import ProtocolError
from compiled.protocol import codec, frames
from compiled.protocol import messages as m
from compiled.protocol.records import File

MESSAGES = st.one_of(
    st.builds(
        m.Build,
        source=st.none() | st.binary(),
        options=st.binary() | st.tuples(st.binary()),
        headers=st.dictionaries(st.binary(), st.binary(), max_size=3),
        routine=st.text(),
    ),
    st.builds(m.Files, st.integers(0, 2**63), st.tuples(st.none() | st.builds(File, st.binary()))),
    st.just(m.Cancel()),
)
FRAMES = st.lists(st.tuples(st.integers(0, 2**64 - 1), MESSAGES), max_size=4)


def drain(decoder):
    return list(iter(decoder.next, None))


@given(FRAMES, st.integers(1, 40))
def test_frames_survive_any_cutting(sent, step):
    stream = b"".join(codec.encode(*each) for each in sent)
    decoder, got = codec.Decoder(m.TO_DAEMON), []
    for at in range(0, len(stream), step):
        decoder.feed(stream[at : at + step])
        got += drain(decoder)
    assert (got, decoder.buffered) == (sent, 0)


@given(MESSAGES, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_damage_gives_a_message_or_a_protocol_error(message, damage):
    body = codec.encode(1, message)[4:]
    for at, value in damage:
        body[at % len(body)] = value
    decoder = codec.Decoder(m.TO_DAEMON)
    decoder.feed(struct.pack(">I", len(body)) + body + codec.encode(2, m.Stop()))
    with contextlib.suppress(ProtocolError):
        first, second = drain(decoder)
        assert isinstance(first.message, m.Message | ProtocolError)
        assert second == (2, m.Stop())


@given(FRAMES, st.integers(1, 40))
def test_plain_maps_and_classes_read_each_other(sent, step):
    stream = bytearray()
    for request_id, message in sent:
        frames.append(stream, request_id, frames.as_fields(message))
    decoder = codec.Decoder(m.TO_DAEMON)
    decoder.feed(stream)
    assert drain(decoder) == sent
    stream = b"".join(codec.encode(*each) for each in sent)
    reader, got = frames.FieldsReader(), []
    for at in range(0, len(stream), step):
        reader.feed(stream[at : at + step])
        got += drain(reader)
    assert [(n, codec.from_fields(fields, m.TO_DAEMON)) for n, fields in got] == sent


@given(MESSAGES, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_map_gives_a_message_or_a_protocol_error(message, damage):
    frame = codec.encode(1, message)
    for at, value in damage:
        frame[4 + at % (len(frame) - 4)] = value
    reader = frames.FieldsReader()
    reader.feed(frame)
    with contextlib.suppress(ProtocolError):
        assert isinstance(codec.from_fields(reader.next()[1], m.TO_DAEMON), m.Message)
