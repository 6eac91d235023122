"""The decisions of `Framing`, with no I/O."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from wsproto import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Ping

from compass_runner.link import framing
from compass_runner.link.framing import Framing, ReaderAction


def feed(ours, data):
    ours.receive_data(data)
    return list(ours.events())


def close_codes(events):
    return [event.code for event in events if isinstance(event, CloseConnection)]


@pytest.mark.slow
def test_endless_empty_fragments_are_refused():
    ours = Framing(ConnectionType.CLIENT)
    assert not close_codes(feed(ours, b"\x01\x00" + b"\x00\x00" * (2**17 - 1)))
    assert close_codes(feed(ours, b"\x00\x00")) == [1009]


def test_fragments_are_counted_for_each_message_and_pings_are_not(monkeypatch):
    monkeypatch.setattr(framing, "_MAX_FRAGMENTS", 3)
    ours, three = Framing(ConnectionType.CLIENT), b"\x01\x00\x89\x00\x00\x00\x80\x00"
    assert not close_codes(feed(ours, three * 2 + b"\x01\x00\x00\x00\x00\x00"))
    assert close_codes(feed(ours, b"\x80\x00")) == [1009]
    assert ours.reader_action is ReaderAction.STOP


def test_empty_messages_fill_the_backlog(monkeypatch):
    monkeypatch.setattr(framing, "_MAX_BACKLOG", 1000)
    ours = Framing(ConnectionType.CLIENT)
    feed(ours, b"\x81\x00" * 16)
    assert ours.reader_action is ReaderAction.PAUSE
    ours.message_taken("")
    assert ours.reader_action is ReaderAction.CONTINUE


def test_a_full_backlog_stops_reading_once_we_close(monkeypatch):
    monkeypatch.setattr(framing, "_MAX_BACKLOG", 0)
    ours = Framing(ConnectionType.CLIENT)
    feed(ours, b"\x81\x00")
    ours.send(CloseConnection(1000))
    assert ours.reader_action is ReaderAction.STOP


@given(
    st.lists(st.sampled_from([0, 1, 125, 126, 65535, 65536]), max_size=4),
    st.lists(st.integers(1, 20), max_size=30),
    st.permutations(ConnectionType),
)
def test_sizes_are_exact_however_the_bytes_are_split(monkeypatch, sizes, cuts, sides):
    largest = 1 + max(sizes, default=0)
    monkeypatch.setattr(framing, "MAX_MESSAGE_BYTES", largest)
    monkeypatch.setattr(framing, "_MAX_BACKLOG", 0)
    theirs, ours = Connection(sides[0]), Framing(sides[1])

    def message(size):
        events = BytesMessage(b"a", message_finished=False), Ping(b"hi"), BytesMessage(bytes(size))
        return b"".join(map(theirs.send, events))

    data = b"".join(map(message, sizes))
    for cut in [*cuts, len(data)]:
        assert not close_codes(feed(ours, data[:cut]))
        data = data[cut:]
    for size in sizes:
        assert ours.reader_action is ReaderAction.PAUSE
        ours.message_taken(bytes(1 + size))
    assert ours.reader_action is ReaderAction.CONTINUE
    assert close_codes(feed(ours, message(largest))) == [1009]
