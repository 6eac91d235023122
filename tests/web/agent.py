"""A small ACP agent. It runs each `$ COMMAND` line of its prompt as a tool call, and says so."""

import json
import re
import subprocess
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, /, **rest):
    params = {"sessionId": "s", "update": {"sessionUpdate": kind, **rest}}
    send(method="session/update", params=params)


def say(kind, text):
    update(kind, content={"type": "text", "text": text})


def take_turn(text, spent):
    # A revision quotes the step again, and only its feedback is new.
    commands = re.findall(r"(?m)^\W*\$ (.*?)`?$", text.rpartition("review comments")[2])
    say("agent_thought_chunk", "The task is small, so I will make the change and then check it.")
    for number, command in enumerate(commands):
        call = {"toolCallId": f"{spent}-{number}", "title": command, "kind": "execute"}
        update("tool_call", **call, status="in_progress", rawInput={"command": command})
        ran = subprocess.run(command, shell=True, capture_output=True, text=True)
        content = [{"type": "content", "content": {"type": "text", "text": ran.stdout}}]
        status = "failed" if ran.returncode else "completed"
        update("tool_call_update", **call, status=status, content=content)
        say("agent_message_chunk", ran.stdout)
    say("agent_message_chunk", "I have made the change.")
    update("usage_update", used=1, size=9, cost={"amount": spent, "currency": "USD"})


spent = 0
for line in sys.stdin:
    match json.loads(line):
        case {"id": id, "method": "initialize"}:
            abilities = {"sessionCapabilities": {"resume": {}}}
            send(id=id, result={"protocolVersion": 1, "agentCapabilities": abilities})
        case {"id": id, "method": "session/new" | "session/resume"}:
            send(id=id, result={"sessionId": "s"})
        case {"id": id, "method": "session/prompt", "params": params}:
            take_turn(params["prompt"][-1]["text"], spent := spent + 0.25)
            send(id=id, result={"stopReason": "end_turn"})
