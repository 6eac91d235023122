"""A mock model on loopback, in the shapes of OpenAI's, Anthropic's and Google's streaming APIs.

Agents make side requests, for titles and the like, so it answers by content. A prompt holds an
order such as `<<2 write notes.txt>>`, and the one with the highest number in a request counts:

    write NAME     call the agent's tool that writes a file
    run COMMAND    call its shell tool
    stall          begin an answer, and never finish it
    say TEXT       answer with the text

`python model.py LOG` prints its URL, appends each request to LOG, and ends with its stdin.
"""

import json
import re
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

KEY = "made-up-key-that-the-mock-accepts"
CONTENT = "written by the mock model\n"
ORDER = re.compile(r"<<(\d+) (write|run|stall|say) ?(.*?)>>")
# No hidden folders: Gemini also names one of its own after the workspace.
WORKSPACE = re.compile(r"(?<=[\s`])(?:/\w[\w.-]*)+/workspace\b")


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


# By a part of the path: the shape, the write tool, its name for the file, and the shell tool.
DIALECTS = {
    "/chat/completions": (openai, "write", "filePath", "bash"),
    "/v1/messages": (anthropic, "Write", "file_path", "Bash"),
    "generatecontent": (google, "write_file", "file_path", "run_shell_command"),
}


def decide(body, write_tool, file_field, shell_tool):
    """The text to answer with, and a tool call or None."""
    orders = ORDER.findall(body)
    if not orders or not json.loads(body).get("tools"):
        return "A side answer.", None
    number, verb, rest = max(orders, key=lambda order: int(order[0]))
    id = f"toolu_order_{number}_"
    if verb == "say":
        return rest, None
    if verb == "stall":
        return "Stalling.", None
    if id in body:
        return "Finished.", None
    if verb == "run":
        args = {"command": rest, "description": "Run it"}
        return "Running.", {"id": id, "name": shell_tool, "args": args}
    # Real models give absolute paths, which they take from the agent's own instructions.
    path = rest if rest.startswith("/") else f"{WORKSPACE.search(body)[0]}/{rest}"
    args = {file_field: path, "content": CONTENT}
    return "Writing.", {"id": id, "name": write_tool, "args": args}


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # A stopped agent hangs up.
            super().handle()

    def do_GET(self):
        self.refuse(404, "not_found_error", "There is only a model here.")

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        with self.server.lock:
            print(json.dumps({"path": self.path, "body": body}), file=self.server.log, flush=True)
        dialect = next((each for part, each in DIALECTS.items() if part in self.path.lower()), None)
        if dialect is None:
            return self.do_GET()
        if KEY not in str(self.headers):
            if dialect[0] is google:
                return self.refuse(400, "INVALID_ARGUMENT", "API key not valid.")
            return self.refuse(401, "authentication_error", "Incorrect API key provided.")
        shape, *tools = dialect
        text, call = decide(body, *tools)
        if json.loads(body).get("stream") or "stream" in self.path:
            return self.stream(shape(text, call), stall=text == "Stalling.")
        return self.do_GET()

    def stream(self, events, stall):
        self.begin(200, "text/event-stream")
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            if stall and "Stalling." in str(event):
                self.rfile.read(1)  # Until the agent hangs up.
                return

    def refuse(self, code, kind, message):
        self.begin(code, "application/json")
        error = {"code": code, "type": kind, "status": kind, "message": message}
        self.wfile.write(json.dumps({"type": "error", "error": error}).encode())

    def begin(self, code, content_type):
        self.send_response(code)
        self.send_header("Content-Type", content_type)
        self.end_headers()


def main(log):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, open(log, "a") as server.log:
        server.lock = threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        sys.stdin.read()
        server.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
