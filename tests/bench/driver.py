"""One load generator for the runner and its peers: a blocking websocket server that each dials.

It has no event loop and parses no result, so that the other end sets the pace.
"""

import itertools
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol

from compass_runner.protocol.frames import SUBPROTOCOL

from ..processes import PATIENCE, PROGRAM
from .harness import environment

IN_FLIGHT = 256


class Driver:
    def __init__(self, connection, pid):
        self._connection = connection
        self._pid = pid
        self._protocol = ServerProtocol(subprotocols=[SUBPROTOCOL], max_size=None)
        self._ids = itertools.count()
        self._features = []
        self._enrolled = False
        self._latest = []

    def frame(self, kind, **body):
        return self._template(kind, body) % next(self._ids)

    def frames(self, count, kind, **body):
        template = self._template(kind, body)
        return [template % number for number in itertools.islice(self._ids, count)]

    def _template(self, kind, body):
        return json.dumps({"request_id": "%024d", kind: body}, separators=(",", ":")).encode()

    def send(self, messages):
        for message in messages:
            self._protocol.send_text(message)
        if data := b"".join(self._protocol.data_to_send()):
            self._connection.sendall(data)

    def receive(self):
        """Read once, answer any calls, and return how many results came. An error is raised."""
        if not (data := self._connection.recv(2**18)):
            raise ConnectionError("the process under test hung up")
        self._protocol.receive_data(data)
        results, replies, self._latest = 0, [], []
        for event in self._protocol.events_received():
            if not isinstance(event, Frame):
                self._protocol.send_response(self._protocol.accept(event))
            elif event.opcode is Opcode.TEXT:
                self._latest.append(message := bytes(event.data))
                if b'"error":' in message:
                    raise RuntimeError(f"a command failed: {message[:500].decode()}")
                results += message.count(b'"request_id":')
                if b'"call_id":' in message:
                    replies += self._answer(json.loads(message))
        self.send(replies)
        return results

    def _answer(self, message):
        for call in message if isinstance(message, list) else [message]:
            if "enroll" in call:
                self._enrolled = True
                reply = {"enroll": {"reattached": False, "features": self._features}}
            elif "commit_transcript" in call:
                reply = {"commit_transcript": {}}
            else:
                continue
            yield json.dumps({"call_id": call["call_id"], **reply}).encode()

    def enroll(self, features):
        self._features = features
        while not self._enrolled:
            self.receive()

    def ask(self, kind, **body):
        """The seconds from a command to its result."""
        frame = self.frame(kind, **body)
        began = time.perf_counter()
        self.send([frame])
        while not self.receive():
            pass
        return time.perf_counter() - began

    def until_statuses(self, messages):
        """Send these in one write, and give the seconds until the `status` in them is answered."""
        began = time.perf_counter()
        self._latest = []
        self.send(messages)
        while not any(b'"statuses":' in message for message in self._latest):
            self.receive()
        return time.perf_counter() - began

    def open_session(self, name):
        self.ask("provision", container_name=name)
        self.ask("start", container_name=name, session_id=name)

    def flood(self, frames, batch=1):
        """The seconds until every frame is answered, with `IN_FLIGHT` of them under way."""
        messages = frames
        if batch > 1:
            starts = range(0, len(frames), batch)
            messages = [b"[%b]" % b",".join(frames[at : at + batch]) for at in starts]
        sent = answered = 0
        began = time.perf_counter()
        while answered < len(frames):
            allowed = (answered + IN_FLIGHT) // batch
            self.send(messages[sent:allowed])
            sent = allowed
            answered += self.receive()
        return time.perf_counter() - began

    def resident(self):
        """The other end's resident memory, in bytes."""
        status = Path(f"/proc/{self._pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) * 1024

    def cpu(self):
        """The seconds for which the other end's main thread has run."""
        return int(Path(f"/proc/{self._pid}/schedstat").read_text().split()[0]) / 1e9


@contextmanager
def _dialled_by(*argv, under=None):
    with (
        tempfile.TemporaryDirectory(dir=under) as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        listener.settimeout(PATIENCE)
        url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        env = environment(folder) | {"COMPASS_TOKEN": "bench"}
        with subprocess.Popen([*argv, url], cwd=folder, env=env, stdin=subprocess.DEVNULL) as child:
            connection = None
            try:
                connection, _ = listener.accept()
                connection.settimeout(PATIENCE)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                yield Driver(connection, child.pid)
            finally:
                child.kill()
                child.wait()
                if connection is not None:
                    connection.close()


@contextmanager
def open_runner(*flags, batch=False, serial=False, under=None):
    """A real `connect` process. It is killed at the end, so leave no process running in it."""
    program = (sys.executable, "-m", "tests.bench.peers", "serial") if serial else PROGRAM
    # While another process is measured, nobody answers this one's pings.
    with _dialled_by(
        *program, "connect", "--runner-id", "bench", "--keepalive", "600", *flags, under=under
    ) as driver:
        driver.enroll(["batch"] if batch else [])
        yield driver


@contextmanager
def open_echo(library):
    with _dialled_by(sys.executable, "-m", "tests.bench.peers", library) as driver:
        driver.receive()
        driver.ask("status")
        yield driver
