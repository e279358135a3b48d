"""Two ends of a stream, over connections that are cut anywhere."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from sandbox_rlm.protocol.stream import ProtocolError, Stream

END = st.sampled_from([0, 1])


class TwoEnds(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ends, self.on_the_way = [Stream(), Stream()], [b"", b""]
        self.sent, self.received = [[], []], [[], []]

    @rule(end=END, text=st.text("a€😀.+ 1", min_size=1, max_size=5), times=st.sampled_from([1, 30_000]))
    def send(self, end, text, times):
        self.sent[end].append(text.encode() * times)
        self.ends[end].send(self.sent[end][-1] + b"\n")

    @rule(end=END, size=st.sampled_from([1, 7, 70_000, 10**9]))
    def carry(self, end, size):
        data = self.ends[end].data_to_write(size)
        data.decode()  # providers carry text
        self.on_the_way[end] += data
        chunk, self.on_the_way[end] = self.on_the_way[end][:size], self.on_the_way[end][size:]
        self.received[end] += self.ends[1 - end].receive(chunk)

    @rule()
    def drop(self):
        self.on_the_way = [b"", b""]
        for end in self.ends:
            end.reconnect()

    @invariant()
    def nothing_is_doubled_changed_or_out_of_order(self):
        for sent, received in zip(self.sent, self.received, strict=True):
            assert received == sent[: len(received)]

    def teardown(self):
        for end in (0, 1, 0, 1):
            self.ends[end].send_heartbeat()
            self.carry(end, 10**9)
        assert self.received == self.sent and [end.backlog for end in self.ends] == [0, 0]


TestTwoEnds = TwoEnds.TestCase
TestTwoEnds.settings = settings(max_examples=60, stateful_step_count=30)


def test_a_receiver_acknowledges_by_itself_before_much_is_kept():
    sender, receiver = Stream(), Stream()
    for _ in range(100):
        sender.send(b"x" * 50_000 + b"\n")
        receiver.receive(sender.data_to_write())
        sender.receive(receiver.data_to_write())
        assert sender.backlog < 400_000


@pytest.mark.parametrize("frame", [b"hello\n", b"2 0.skipped\n", b"0 1.\n", b"1 0+" + b"x" * 200_000])
def test_what_is_no_frame_or_does_not_fit_is_refused(frame):
    with pytest.raises(ProtocolError):
        Stream().receive(frame)
