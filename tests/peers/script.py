"""Calls one tool of the gateway from a shell: `python script.py TOOL JSON [FIELD]`.

It prints the result, or that one field of it. A tool error goes to stderr, with the exit code 1.
"""

import json
import os
import shlex
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit


def call(tool, field=None, **arguments):
    """The command that makes this call."""
    extra = [field] if field else []
    return shlex.join([sys.executable, "-IS", __file__, tool, json.dumps(arguments), *extra])


def main(tool, arguments, field=None):
    url = urlsplit(os.environ["COMPASS_GATEWAY_URL"])
    params = {"name": tool, "arguments": json.loads(arguments)}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Authorization": f"Bearer {os.environ['COMPASS_GATEWAY_TOKEN']}"}
    connection = HTTPConnection(url.netloc, timeout=70)
    connection.request("POST", url.path, body, headers)
    result = json.load(connection.getresponse())["result"]
    if result["isError"]:
        sys.exit(result["content"][0]["text"])
    print(result["structuredContent"][field] if field else result["content"][0]["text"])


if __name__ == "__main__":
    main(*sys.argv[1:])
