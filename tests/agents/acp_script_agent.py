"""An ACP agent in plain JSON. A prompt is Python, run with this module's names.

`MODE` says how it starts, and what it can restore. Its own state is a file in its home. `MODELS`
says how it offers models, and each process begins with the model `small`. `MCP` names the MCP
transport that it can use.
"""

import json
import os
import sys
import uuid
from pathlib import Path

MODE = os.environ.get("MODE", "")
ABLE = {"resume": {"sessionCapabilities": {"resume": {}}}, "load": {"loadSession": True}}
KINDS = ("allow_always", "allow_once", "reject_always", "reject_once")
MODELS = os.environ.get("MODELS", "")
MODEL = "small"
# The `mcpServers` that this process was given, by method.
SERVERS = {}


def offer():
    names = ("small", "large", "broken", "ignored")
    if MODELS == "list":
        listed = [{"modelId": name} for name in names]
        return {"models": {"availableModels": listed, "currentModelId": MODEL}}
    values = [{"value": name} for name in names]
    if MODELS == "groups":
        values = [{"group": "a", "options": values[:1]}, {"group": "b", "options": values[1:]}]
    option = {"id": "llm", "category": "model", "currentValue": MODEL, "options": values}
    return {"configOptions": [{"id": "mode", "category": "mode"}, option]} if MODELS else {}


def set_model(name):
    global MODEL
    if name == "broken":
        return {"error": {"code": -32602, "message": "not in your plan"}}
    MODEL = MODEL if name == "ignored" else name
    return {"result": {} if MODELS == "list" else offer()}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def hear():
    return json.loads(sys.stdin.readline() or sys.exit())


def update(kind, /, **fields):
    send(method="session/update", params={"update": {"sessionUpdate": kind, **fields}})


def say(text):
    update("agent_message_chunk", content={"type": "text", "text": text})


def spend(total):
    update("usage_update", used=1, size=9, cost={"amount": total, "currency": "USD"})


def ask(kinds=KINDS, meta=None, **call):
    options = [{"optionId": kind.upper(), "kind": kind, "name": kind} for kind in kinds]
    params = {"toolCall": call, "options": options, "_meta": meta}
    send(id="ask", method="session/request_permission", params=params)
    outcome = hear()["result"]["outcome"]
    say(outcome.get("optionId", outcome["outcome"]) + " ")


def answer(method, params):
    if "mcpServers" in params:
        SERVERS[method] = params["mcpServers"]
    if method == "initialize":
        version = 2 if MODE == "future" else 1
        able = ABLE.get(MODE.split("-")[0], {})
        able = able | (
            {"mcpCapabilities": {os.environ["MCP"]: True}} if "MCP" in os.environ else {}
        )
        about = {"agentCapabilities": able, "agentInfo": {"version": os.environ.get("VERSION")}}
        return {"result": {"protocolVersion": version, **about}}
    if method == "authenticate":
        if params["methodId"] != "key":
            return {"error": {"code": -32602, "message": "no such method"}}
        (Path.home() / "login").touch()
        return {"result": {}}
    if method == "session/new":
        if MODE == "logged-out" and not (Path.home() / "login").exists():
            return {"error": {"code": -32000, "message": "Please sign in"}}
        (Path.home() / (name := uuid.uuid4().hex)).touch()
        return {"result": {"sessionId": name, **offer()}}
    if method == "session/set_model" and MODELS == "list":
        return set_model(params["modelId"])
    if method == "session/set_config_option" and params["configId"] == "llm":
        return set_model(params["value"])
    if method == "session/prompt":
        scope = {**globals(), "params": params, "reply": {"result": {"stopReason": "end_turn"}}}
        exec(params["prompt"][-1]["text"], scope)
        return scope["reply"]
    if MODE.endswith("-hangs"):
        hear()
    if MODE.endswith("-dies"):
        sys.exit(9)
    if not (Path.home() / params["sessionId"]).exists():
        return {"error": {"code": -32002, "message": "no such session"}}
    if method == "session/load":
        say("REPLAYED")
    return {"result": None if MODE.endswith("-terse") else offer() or None}


while True:
    request = hear()
    if "id" in request and MODE != "mute":
        reply = answer(request["method"], request["params"])
        send(id=request["id"], **reply)
        if request["method"] == "session/load":
            say("REPLAYED")
