"""An agent that spawns peers in several loops, and logs each call, until its session is stopped.

It runs in a container, so it needs only the standard library. Its arguments are the log's path,
the number of loops, and the seconds for which a loop pauses after each spawn.
"""

import itertools
import json
import os
import sys
import threading
import time
from urllib.request import Request, urlopen


def call(log, tool, **arguments):
    """Call a tool, log how it went, and return the text of its answer."""
    params = {"name": tool, "arguments": arguments}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Authorization": f"Bearer {os.environ['COMPASS_GATEWAY_TOKEN']}"}
    request = Request(os.environ["COMPASS_GATEWAY_URL"], body.encode(), headers)
    began = time.perf_counter()
    try:
        with urlopen(request, timeout=120) as response:
            result = json.load(response)["result"]
        outcome, text = "tool error" if result["isError"] else "ok", result["content"][0]["text"]
    except Exception as error:
        outcome, text = "out of band", repr(error)
    entry = {"tool": tool, "seconds": time.perf_counter() - began, "outcome": outcome, "text": text}
    log.write(f"{json.dumps(entry)}\n".encode())
    return text


def spawn_in_a_loop(log, loop, pause):
    for number in itertools.count():
        name = f"loop{loop}-{number}"
        if "live peers is reached" not in call(log, "spawn_peer", name=name, prompt="true"):
            call(log, "despawn_peer", name=name)
        time.sleep(pause)


def main(path, loops, pause):
    with open(path, "ab", buffering=0) as log:
        threads = [
            threading.Thread(target=spawn_in_a_loop, args=(log, loop, float(pause)))
            for loop in range(int(loops))
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
