"""`examples/own_commands.py`, as a process of its own behind a real websocket."""

import ast
import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from websockets.sync.client import connect

from compass_runner import core

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_commands.py"


@pytest.fixture(scope="module")
def url():
    with subprocess.Popen([sys.executable, EXAMPLE], stdout=subprocess.PIPE, text=True) as example:
        try:
            yield example.stdout.readline().strip()
        finally:
            example.kill()


def bake(request_id, oven, seconds=0):
    return json.dumps({"id": request_id, "oven": oven, "seconds": seconds})


def ask(socket, message):
    socket.send(message)
    return json.loads(socket.recv(30))


def test_it_is_short_and_uses_only_public_names():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 60
    imports = [node for node in ast.parse(source).body if "compass_runner" in ast.unparse(node)]
    assert [node.module for node in imports] == ["compass_runner.core"]
    assert {alias.name for alias in imports[0].names} <= set(core.__all__)


def test_a_slow_command_delays_only_its_own_oven_and_ends_with_its_connection(url):
    with connect(url, proxy=None) as socket:
        socket.send(bake("slow", "left", 3600))
        socket.send(bake("behind", "left"))
        assert ask(socket, bake("quick", "right"))["id"] == "quick"
    with connect(url, proxy=None) as socket:
        assert ask(socket, bake("behind", "left"))["id"] == "behind"


def test_a_repeat_on_another_connection_gets_the_first_result(url):
    with connect(url, proxy=None) as first, connect(url, proxy=None) as second:
        assert ask(first, bake("once", "left")) == ask(second, bake("once", "left"))
        assert "IdReused" in ask(second, bake("once", "right"))["error"]


def test_a_bad_command_gets_an_error_and_the_connection_lives(url):
    with connect(url, proxy=None) as socket:
        assert "JSONDecodeError" in ask(socket, "{")["error"]
        assert ask(socket, bake("after", "left"))["id"] == "after"


def test_ctrl_c_ends_it_without_a_traceback():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell may be ignoring it.
    with subprocess.Popen([sys.executable, EXAMPLE], preexec_fn=restore, **pipes) as example:
        example.stdout.readline()
        example.send_signal(signal.SIGINT)
        assert example.communicate(timeout=30) == ("stopped\n", "")
