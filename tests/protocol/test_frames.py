import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compass_runner.protocol import frames
from compass_runner.protocol.calls import Config
from compass_runner.protocol.commands import Provision, Provisioned
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.limits import MAX_JSON_COLLECTIONS, MAX_MESSAGE_BYTES

VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2**70, 1.5, "", "a", "é\0", "\ud800", "READY"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("aA="), inner),
    max_leaves=3,
)


def test_a_request_and_its_reply_survive_the_trip():
    [frame] = frames.split(frames.write_request("request_id", "1", Provision("web")))
    assert frames.read(frame, frames.RUNNER) == frames.Asked("1", Provision("web"))
    [frame] = frames.split(frames.write_reply("request_id", "1", "provision", Provisioned("web")))
    assert frames.read_reply(frames.read(frame, frames.SERVER).frame, Provision) == Provisioned(
        "web"
    )


@pytest.mark.parametrize(
    ("body", "code"),
    [({"new": {}}, Code.UNIMPLEMENTED), ({"status": {}, "stop": {}}, Code.INVALID_ARGUMENT)],
)
def test_a_frame_needs_exactly_one_known_kind(body, code):
    assert frames.read({"request_id": "1", **body}, frames.RUNNER).error.code == code


@pytest.mark.parametrize("bad", [None, 1, "", "x" * 129, "\ud800"], ids=lambda bad: ascii(bad)[:9])
def test_a_frame_without_a_usable_id_cannot_be_answered(bad):
    with pytest.raises(ValueError):
        frames.read({"request_id": bad, "status": {}}, frames.RUNNER)


@pytest.mark.parametrize("opening", ["[", '{"a":'])
def test_deep_nesting_is_refused(opening):
    with pytest.raises(ValueError, match="nested too deeply"):
        frames.split(opening * 100_000)


@pytest.mark.parametrize("before", ["", "\\", '"', '\\"'])
def test_a_flood_of_brackets_is_refused_unless_it_is_text(before):
    flood = "[]," * (3 * MAX_JSON_COLLECTIONS)
    assert frames.split(json.dumps([before, before + flood])) == [before, before + flood]
    with pytest.raises(ValueError, match="arrays and objects"):
        frames.split(f"[{json.dumps(before)},{flood}0]")


def test_a_binary_message_has_no_frames():
    with pytest.raises(ValueError, match="binary"):
        frames.split(b"{}")


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ({"error": {"code": "NOT_FOUND"}}, Code.NOT_FOUND),
        ({"error": {"code": "NEWER"}}, Code.INTERNAL),
        ({"provision": 3}, Code.INTERNAL),
    ],
)
def test_a_reply_that_holds_no_result_is_an_error(frame, code):
    assert frames.read_reply(frame, Provision).code == code


def test_a_result_over_the_limit_in_bytes_becomes_an_error():
    result = Config(1, "é" * (MAX_MESSAGE_BYTES // 2))
    reply = json.loads(frames.write_reply("call_id", "1", "fetch_config", result))
    assert reply["error"]["code"] == "INTERNAL"


@pytest.mark.parametrize("role", [frames.RUNNER, frames.SERVER], ids=["runner", "server"])
@given(data=st.data())
def test_any_request_is_read_or_answered_with_an_error(role, data):
    request = data.draw(st.sampled_from(list(role.requests.values())))
    fields = {field.name: st.just("a") | VALUES for field in attrs.fields(request)}
    body = data.draw(st.fixed_dictionaries(fields) | VALUES)
    [frame] = frames.split(json.dumps({role.answers: "1", request.kind: body}))
    read = frames.read(frame, role)
    if isinstance(read, frames.Malformed):
        assert frames.write_reply(role.answers, "1", "error", read.error).encode()
    else:
        [again] = frames.split(frames.write_request(role.answers, "1", read.body))
        assert frames.read(again, role) == read


@pytest.mark.parametrize("role", [frames.RUNNER, frames.SERVER], ids=["runner", "server"])
@given(
    frame=st.dictionaries(
        st.sampled_from(["request_id", "call_id", "error", "provision", "config_version"]), VALUES
    )
)
def test_any_frame_is_read_or_unusable(role, frame):
    try:
        read = frames.read(frame, role)
    except ValueError as problem:
        assert str(problem)
    else:
        if isinstance(read, frames.Answered):
            assert isinstance(frames.read_reply(frame, Provision), CompassError)
