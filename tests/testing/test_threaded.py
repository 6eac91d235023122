"""`connect_runner`, against servers that know nothing of Trio."""

import json
import socket
from pathlib import Path
from queue import Queue

import pytest

from compass_runner import Code, CompassError
from compass_runner.testing import connect_runner

from ..processes import is_running
from .support import DENIED, ENROLLED, answer


def test_it_enrolls_and_comes_back_after_a_close(listen, compass_connect):
    seen = Queue()

    def handler(link):
        enroll = answer(link, ENROLLED)
        seen.put((link, link.request.headers["Authorization"], enroll["runner_id"]))
        link.recv(20)

    runner = compass_connect(listen(handler), "key", runner_id="r7")
    link, *first = seen.get(timeout=20)
    link.close()
    _, *second = seen.get(timeout=20)
    assert first == second == ["Bearer key", runner.runner_id] == ["Bearer key", "r7"]


def test_leaving_ends_its_processes_and_deletes_its_folder(listen):
    said = Queue()

    def handler(link):
        answer(link, ENROLLED)
        text = """trap '' TERM; echo "$$ $PWD"; exec sleep 60"""
        for kind, body in {
            "provision": {"container_name": "a"},
            "start": {"container_name": "a", "session_id": "s"},
            "prompt": {"session_id": "s", "text": text},
        }.items():
            link.send(json.dumps({"request_id": kind, kind: body}))
        for frame in map(json.loads, link):
            if commit := frame.get("commit_transcript"):
                link.send(json.dumps({"call_id": frame["call_id"], "commit_transcript": {}}))
                for entry in commit["entries"]:
                    if (data := json.loads(entry["entry_json"]))["type"] == "output":
                        said.put(data["text"])

    with pytest.raises(KeyError, match="the test's own"), connect_runner(listen(handler)):
        pid, workspace = said.get(timeout=20).split()
        assert is_running(pid) and Path(workspace).exists()
        raise KeyError("the test's own")
    assert not is_running(pid)
    assert not Path(workspace).parents[2].exists()


@pytest.mark.parametrize(
    ("handler", "timeout", "code", "why"),
    [
        (lambda link: (answer(link, DENIED), link.recv(20)), 20, "PERMISSION_DENIED", "who are"),
        (lambda link: link.recv(20), 20, "UNAVAILABLE", "closed the link without answering"),
        (list, 0.3, "UNAVAILABLE", "no answer in 0.3 s.*wait=False"),
    ],
    ids=["refused", "closed", "silent"],
)
def test_a_failure_to_enroll_names_its_cause(listen, handler, timeout, code, why):
    with (
        pytest.raises(CompassError, match=f"{code}: runner test could not enroll: .*{why}"),
        connect_runner(listen(handler), timeout=timeout),
    ):
        pytest.fail("the block ran")


def test_a_failure_that_nobody_waited_for_is_raised_on_leaving():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            pytest.raises(CompassError, match="could not enroll: cannot connect to 127"),
            connect_runner(f"ws://127.0.0.1:{closed.getsockname()[1]}", wait=False) as runner,
        ):
            runner._worker._thread.join(20)


def test_it_can_be_left_before_it_has_enrolled(listen):
    with connect_runner(listen(list), wait=False) as runner:
        pass
    with pytest.raises(CompassError, match="stopped before it enrolled"):
        runner.wait_enrolled()


def test_a_bad_url_or_token_is_refused(listen):
    for url, token in [("no scheme", "key"), (listen(list), "two words")]:
        with pytest.raises(CompassError) as refusal, connect_runner(url, token):
            pass
        assert refusal.value.code == Code.INVALID_ARGUMENT
