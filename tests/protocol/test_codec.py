import pytest

from compass_runner.protocol import codec
from compass_runner.protocol.calls import Enroll, NewEntry
from compass_runner.protocol.commands import SessionStatus, Start, State
from compass_runner.protocol.errors import CompassError

ENTRY = NewEntry(1, "{}", "key", False)
START = Start("web", session_id="s", env={"A": "é"})
ENROLL = Enroll("r", "b", ("batch",), ("web",), (SessionStatus("s", "web", State.READY),))


def plain(message):
    return codec.loads(codec.dumps(codec.unstructure(message)))


@pytest.mark.parametrize("message", [ENTRY, START, ENROLL])
def test_a_message_survives_the_trip_and_unknown_fields_are_ignored(message):
    assert codec.structure({**plain(message), "new": 1}, type(message), "m") == message


@pytest.mark.parametrize(
    ("message", "field", "value"),
    [
        (ENTRY, "entry_json", None),
        (ENTRY, "entry_json", "\ud800"),
        (ENTRY, "checkpoint", "no"),
        (ENTRY, "checkpoint", 1),
        (ENTRY, "entry_seq", 3.9),
        (ENTRY, "entry_seq", True),
        (ENTRY, "entry_seq", 0),
        (ENTRY, "entry_seq", 2**53),
        (ENROLL, "features", "abc"),
        (ENROLL, "runner_id", "r\n"),
        (ENROLL, "sessions", [{"session_id": "s", "container_name": "c", "state": "NEW"}]),
        (START, "env", [["A", "b"]]),
        (START, "env", {"A=": "b"}),
        (START, "env", {"A": "\0"}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_nothing_is_coerced_and_the_field_is_named(message, field, value):
    with pytest.raises(CompassError, match=rf"INVALID_ARGUMENT: m\.{field}"):
        codec.structure({**plain(message), field: value}, type(message), "m")


def test_a_missing_field_is_named():
    with pytest.raises(CompassError, match=r"m\.entry_seq: this field is required"):
        codec.structure({}, NewEntry, "m")


def test_a_rule_across_fields_is_explained():
    with pytest.raises(CompassError, match="exactly one of"):
        codec.structure({"container_name": "web"}, Start, "m")


@pytest.mark.parametrize(
    "text",
    ["", "NaN", "[-Infinity]", "[" * 10**6, '{"a":' * 10**6, "9" * 10**6],
    ids=lambda text: text[:12],
)
def test_every_failure_to_parse_is_a_value_error(text):
    with pytest.raises(ValueError):
        codec.loads(text)


def test_the_canonical_text_ignores_the_order_of_keys_and_nothing_else():
    def text(**fields):
        return codec.canonical(Start("web", **{"session_id": "s"} | fields))

    assert text(env={"A": "1", "B": "2"}) == text(env={"B": "2", "A": "1"})
    different = [
        text(),
        text(env={"A": "1", "B": "2"}),
        text(env={"A": "2", "B": "1"}),
        text(env={"A": "1'), ('B', '2"}),
        text(session_id=None, resume_session_id="s"),
    ]
    assert len(set(different)) == len(different)
