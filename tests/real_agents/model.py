"""A mock model on loopback, in the shapes of OpenAI's, Anthropic's and Google's streaming APIs.

Agents make side requests, for titles and the like, so it answers by content. A prompt holds an
order such as `<<2 write notes.txt>>`, and those with the highest number in a request count. Several
with that number are carried out one after another.

    write NAME [TEXT]   call the agent's tool that writes a file
    run COMMAND         call its shell tool
    call TOOL [K=V...]  call any tool; a value is a number, or text that is quoted as in a shell
    mcp TOOL [K=V...]   the same for a tool of the gateway, by the agent's own name for it
    apply PEER          run `git apply` on the patch that `wait_peer` last gave for this peer
    read PEER           call the agent's tool that reads a file, on that patch
    stall               begin an answer, and never finish it
    say TEXT            answer with the text, which may be empty

`python model.py FOLDER` prints its URL, and ends with its stdin. It appends each request to
`requests.jsonl` in FOLDER, with the `status` of its answer and the `order` that it was about. While
`refusal.json` is there, it answers with the HTTP error that the file describes: see `Refusal`.
Other requests, such as those for a tunnel, are refused and listed in `others.txt`.
`reactions.json` maps phrases to orders, which count for any request that holds the phrase.
"""

import json
import re
import shlex
import sys
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

KEY = "made-up-key-that-the-mock-accepts"
CONTENT = "written by the mock model\n"
ORDER = re.compile(r"<<(\d+) (write|run|call|mcp|apply|read|stall|say) ?(.*?)>>")
# No hidden folders: Gemini also names one of its own after the workspace.
WORKSPACE = re.compile(r"(?<=[\s`>])(?:/\w[\w.-]*)+/workspace\b")


def openai(text, call):
    def chunk(delta, finish=None, **more):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {"id": "mock", "object": "chat.completion.chunk", "choices": [choice], **more}

    yield chunk({"role": "assistant", "content": text})
    if call:
        function = {"name": call["name"], "arguments": json.dumps(call["args"])}
        yield chunk({"tool_calls": [{"index": 0, "id": call["id"], "function": function}]})
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    yield chunk({}, "tool_calls" if call else "stop", usage=usage)


def anthropic(text, call):
    def block(index, start, delta):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    usage = {"input_tokens": 100, "output_tokens": 10}
    message = {"id": str(uuid4()), "type": "message", "role": "assistant", "model": "mock"}
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    yield from block(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": text})
    if call:
        start = {"type": "tool_use", "id": call["id"], "name": call["name"], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(call["args"])}
        yield from block(1, start, delta)
    stop = {"stop_reason": "tool_use" if call else "end_turn"}
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}


def google(text, call):
    def chunk(part, **more):
        return {"candidates": [{"content": {"role": "model", "parts": [part]}, **more}]}

    yield chunk({"text": text})
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 10, "totalTokenCount": 110}
    last = {"functionCall": call} if call else {"text": ""}
    yield chunk(last, finishReason="STOP") | {"usageMetadata": usage}


def responses(text, call):
    def item(index, **fields):
        return {"type": "response.output_item.done", "output_index": index, "item": fields}

    name = str(uuid4())
    message = {"type": "message", "role": "assistant", "id": f"msg_{name}"}
    yield {"type": "response.created", "response": {"id": name}}
    yield item(0, **message, content=[]) | {"type": "response.output_item.added"}
    yield {"type": "response.output_text.delta", "item_id": message["id"], "delta": text}
    yield item(0, **message, content=[{"type": "output_text", "text": text}])
    if call:
        # Codex's models call its tools from JavaScript. By default it would come back to the model
        # after 30 s, with the script still running.
        script = '// @exec: {"yield_time_ms": 90000}\n'
        script += f"text(await tools.{call['name']}({json.dumps(call['args'])}))"
        yield item(1, type="custom_tool_call", call_id=call["id"], name="exec", input=script)
    usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
    yield {"type": "response.completed", "response": {"id": name, "usage": usage}}


def tools(write_tool, file_field, shell_tool):
    """The functions that give the name and the arguments of a write, and of a command."""
    return (
        lambda path, text: (write_tool, {file_field: path, "content": text}),
        lambda command: (shell_tool, {"command": command, "description": "Run it"}),
    )


def codex_write(path, text):
    lines = "".join(f"+{line}\n" for line in text.splitlines())
    return "apply_patch", f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n"


def codex_run(command):
    leave_sandbox = {"sandbox_permissions": "require_escalated", "justification": "Run it"}
    return "exec_command", {"cmd": command, **leave_sandbox}


# By a part of the path: the shape, and how to write a file and to run a command.
DIALECTS = {
    "/chat/completions": (openai, *tools("write", "filePath", "bash")),
    "/responses": (responses, codex_write, codex_run),
    "/v1/messages": (anthropic, *tools("Write", "file_path", "Bash")),
    "/invoke": (anthropic, *tools("Write", "file_path", "Bash")),
    "generatecontent": (google, *tools("write_file", "file_path", "run_shell_command")),
}
# By shape: what the agent puts before the name of a gateway's tool, and how it reads a file.
GATEWAY = {
    openai: ("compass_", lambda path: ("read", {"filePath": path})),
    responses: ("mcp__compass__", lambda path: ("exec_command", {"cmd": f"cat {path}"})),
    anthropic: ("mcp__compass__", lambda path: ("Read", {"file_path": path})),
    google: ("mcp_compass_", lambda path: ("read_file", {"file_path": path})),
}
# By HTTP status: the message, then Anthropic's type, OpenAI's code and Google's status.
ERRORS = {
    400: ("That cannot be done.", "invalid_request_error", "invalid_value", "INVALID_ARGUMENT"),
    401: (
        "Incorrect API key provided.",
        "authentication_error",
        "invalid_api_key",
        "UNAUTHENTICATED",
    ),
    402: ("Insufficient credits.", "billing_error", "payment_required", "FAILED_PRECONDITION"),
    404: ("There is only a model here.", "not_found_error", "not_found", "NOT_FOUND"),
    429: ("Rate limit reached.", "rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED"),
    500: ("Something broke.", "api_error", "server_error", "INTERNAL"),
    503: ("Come back later.", "api_error", "server_error", "UNAVAILABLE"),
    529: ("Overloaded", "overloaded_error", "server_error", "UNAVAILABLE"),
}


@dataclass
class Refusal:
    """An HTTP error, for the requests whose order contains `order`."""

    status: int
    order: str = ""
    headers: dict = field(default_factory=dict)
    # These replace fields of the body's `error`, such as `message`.
    error: dict = field(default_factory=dict)
    # How many requests get it, or None for all. An agent's own retries count.
    times: int | None = None

    def body(self, shape):
        message, kind, code, status = ERRORS.get(self.status, ERRORS[500])
        if shape is anthropic:
            return {"type": "error", "error": {"type": kind, "message": message, **self.error}}
        if shape is google:
            usual = {"code": self.status, "message": message, "status": status}
            return {"error": usual | self.error}
        return {"error": {"message": message, "type": code, "code": code, **self.error}}


def is_side_request(body):
    if "generate a very short title" in body:  # Codex sends its tools even with this.
        return True
    request = json.loads(body)
    # Codex lists its tools in the input.
    return not any(each.get("tools") for each in (request, *request.get("input", ())))


def parse_call(text):
    name, *words = shlex.split(text)
    pairs = (word.split("=", 1) for word in words)
    return name, {key: int(value) if value.isdigit() else value for key, value in pairs}


def patch_of(peer, body):
    found = re.findall(rf"(/[\w./-]+/{peer}-\w+\.patch)", body)
    return found[-1] if found else "/no-patch-was-given"


def decide(body, reactions, write, run, prefix, read):
    """The order that the request is about, the text to answer with, and a tool call or None."""
    implied = "".join(orders for phrase, orders in reactions.items() if phrase in body)
    orders = list(dict.fromkeys(ORDER.findall(body + implied)))
    if not orders or is_side_request(body):
        return None, "A side answer.", None
    highest = max(int(number) for number, _, _ in orders)
    for index, (number, verb, rest) in enumerate(o for o in orders if int(o[0]) == highest):
        order, id = f"<<{number} {verb} {rest}".strip() + ">>", f"toolu_order_{number}_{index}_"
        if verb in ("say", "stall"):
            return order, rest if verb == "say" else "Stalling.", None
        if id in body:
            continue
        if verb == "write":
            path, _, text = rest.partition(" ")
            # Real models give absolute paths, which they take from the agent's own instructions.
            path = path if path.startswith("/") else f"{WORKSPACE.search(body)[0]}/{path}"
            name, args = write(path, f"{text}\n" if text else CONTENT)
        elif verb in ("call", "mcp"):
            name, args = parse_call(prefix + rest if verb == "mcp" else rest)
        elif verb == "read":
            name, args = read(patch_of(rest, body))
        else:
            name, args = run(rest if verb == "run" else f"git apply --3way {patch_of(rest, body)}")
        text = "Writing." if verb == "write" else "Running."
        return order, text, {"id": id, "name": name, "args": args}
    return order, "Finished.", None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        with suppress(ConnectionError):  # A stopped agent hangs up.
            super().handle()

    def log_message(self, *args):
        """`requests.jsonl` is the log."""

    def do_CONNECT(self):
        self.do_GET()

    def do_GET(self):
        with open(self.server.folder / "others.txt", "a") as log:
            print(self.command, self.path, file=log)
        # Codex tries a websocket first, and 426 makes it use plain HTTP at once.
        self.refuse(Refusal(426 if self.headers["Upgrade"] else 404), openai)

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        dialect = next((each for part, each in DIALECTS.items() if part in self.path.lower()), None)
        if dialect is None:
            return self.do_GET()
        shape, *tools = dialect
        reactions = json.loads((self.server.folder / "reactions.json").read_text())
        order, text, call = decide(body, reactions, *tools, *GATEWAY[shape])
        with self.server.lock:
            refusal = self.choose_refusal(shape, body, order)
            status = refusal.status if refusal else 200
            entry = {"path": self.path, "body": body, "order": order, "status": status}
            print(json.dumps(entry), file=self.server.log, flush=True)
        if refusal:
            return self.refuse(refusal, shape)
        return self.stream(shape(text, call), stall=text == "Stalling.")

    def choose_refusal(self, shape, body, order):
        if KEY not in str(self.headers):
            if shape is google:
                return Refusal(400, error={"message": "API key not valid."})
            return Refusal(401)
        with suppress(FileNotFoundError):
            script = (self.server.folder / "refusal.json").read_text()
            refusal = Refusal(**json.loads(script))
            if order and refusal.order in order and self.server.given[script] != refusal.times:
                self.server.given[script] += 1
                return refusal
        return None if json.loads(body).get("stream") or "stream" in self.path else Refusal(404)

    def stream(self, events, stall):
        self.begin(200, {"Content-Type": "text/event-stream"})
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            if stall and "Stalling." in str(event):
                self.rfile.read(1)  # Until the agent hangs up.
                return

    def refuse(self, refusal, shape):
        self.begin(refusal.status, {"Content-Type": "application/json", **refusal.headers})
        self.wfile.write(json.dumps(refusal.body(shape)).encode())

    def begin(self, status, headers):
        self.send_response(status)
        self.send_header("Connection", "close")
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def main(folder):
    (folder / "reactions.json").write_text("{}")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        open(folder / "requests.jsonl", "a") as server.log,
    ):
        server.folder, server.lock, server.given = folder, threading.Lock(), Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        sys.stdin.read()
        server.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
