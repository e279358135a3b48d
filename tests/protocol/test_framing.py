import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_rlm.protocol.clip import Clip
from sandbox_rlm.protocol.messages import Answer, Died, Done, Need, Output, Ready, Resume, ToolCall, decode, encode
from sandbox_rlm.protocol.stream import LineBuffer, ProtocolError
from sandbox_rlm.values.codec import dumps

words = st.text()
messages = st.one_of(
    st.builds(ToolCall, st.integers(), words, st.lists(words)),
    st.builds(Done, st.integers(0, 2), words, words, st.none() | st.integers()),
    st.builds(Answer, st.integers(), st.booleans(), st.lists(words)),
    *map(st.builds, (Need, Resume, Output, Died)),
)
framed = st.tuples(messages, st.lists(words).map(dumps))
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | words, lambda x: st.lists(x) | st.dictionaries(words, x), max_leaves=4
)


def cut(data, draw):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)))))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


@given(st.lists(framed, max_size=5), st.data())
def test_messages_survive_any_chunking(sent, data):
    stream = b"".join(encode(*each) for each in sent)
    buffer = LineBuffer(10**6)
    lines = [line for chunk in cut(stream, data.draw) for line in buffer.feed(chunk)]
    received = [decode(line) for line in lines]
    assert received == sent and [type(message) for message, _ in received] == [type(message) for message, _ in sent]
    assert all(len(json.loads(line)) == 2 for line in lines)


@given(st.binary(min_size=1), st.none() | st.integers(min_value=1))
def test_the_first_line_carries_any_directory(path, memory):
    ready = Ready("0a", path.decode(errors="surrogateescape"), memory)
    noise, line, _ = (b"half a line" + ready.encode()).split(b"\n")
    assert Ready.decode(noise) is None and vars(Ready.decode(line)) == vars(ready)
    with pytest.raises(ProtocolError):
        Ready.decode(line + b" more")


@pytest.mark.parametrize("chunks", [[b"x" * 11], [b"x" * 6, b"x" * 5], [b"x" * 6, b"x" * 5 + b"\n"]])
def test_a_line_past_the_limit_is_refused(chunks):
    buffer = LineBuffer(10)
    assert buffer.feed(b"0123456789\n" * 3) == [b"0123456789"] * 3
    with pytest.raises(ProtocolError):
        for chunk in chunks:
            buffer.feed(chunk)


@st.composite
def damaged_lines(draw):
    message, body = draw(framed)
    if draw(st.booleans()):
        fields = [type(message).__name__, *message]
        at = draw(st.integers(0, len(fields)))  # the last choice adds a field
        fields[at : at + 1] = [draw(junk)]
        return b"[%b,\t%b]\n" % (json.dumps(fields).encode(), body)
    line = encode(message, body)
    start = draw(st.integers(0, len(line)))
    return line[:start] + draw(st.binary(max_size=4)) + line[start + draw(st.integers(0, 4)) :]


@given(damaged_lines() | st.binary())
def test_the_parser_passes_on_only_well_formed_messages(line):
    try:
        message, body = decode(line.removesuffix(b"\n"))
    except ProtocolError:
        return
    assert decode(encode(message, body)[:-1]) == (message, body)
    if isinstance(message, ToolCall):
        assert {type(message.id), type(message.tool), *map(type, message.keywords)} == {int, str}


@pytest.mark.parametrize("fields", [b'["Output","x"] junk', b'{"Output":1,"x":2}', b"[]"])
def test_fields_are_one_list_and_nothing_more(fields):
    with pytest.raises(ProtocolError):
        decode(b"[%b,\tnull]" % fields)


@given(st.binary(max_size=60), st.data())
def test_a_clip_keeps_the_head_and_tail_whatever_the_chunking(printed, data):
    clip = Clip(20)
    for chunk in cut(printed, data.draw):
        clip.write(chunk)
    notice = f"\n[... output truncated: {len(printed) - 20} bytes omitted ...]\n".encode()
    assert clip.take() == (printed if len(printed) <= 20 else printed[:10] + notice + printed[-10:])
