import asyncio
import json
from contextlib import suppress

from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from compass_runner import ScriptedAgent
from compass_runner.testing import connect_runner


class MyServer:
    """Yours goes here. This one sends its unanswered commands again on each new link."""

    def __init__(self):
        self.unanswered, self.enrolls, self.output = {}, [], asyncio.Queue()

    async def ask(self, kind, **body):
        frame = json.dumps({"request_id": kind, kind: body})
        result = asyncio.get_running_loop().create_future()
        self.unanswered[kind] = frame, result
        await self.socket.send(frame)
        return await result

    async def handle(self, socket):
        self.socket = socket
        with suppress(ConnectionClosed):
            async for message in socket:
                await self.receive(json.loads(message))

    async def receive(self, frame):
        match frame:
            case {"request_id": request_id}:
                self.unanswered.pop(request_id)[1].set_result(frame)
            case {"call_id": call_id, "enroll": body}:
                reply = {"reattached": bool(self.enrolls), "features": []}
                self.enrolls.append(body)
                await self.socket.send(json.dumps({"call_id": call_id, "enroll": reply}))
                for command, _ in list(self.unanswered.values()):
                    await self.socket.send(command)
            case {"call_id": call_id, "commit_transcript": body}:
                for entry in body["entries"]:
                    if (data := json.loads(entry["entry_json"]))["type"] == "output":
                        self.output.put_nowait(data["text"])
                await self.socket.send(json.dumps({"call_id": call_id, "commit_transcript": {}}))


async def echo(turn):
    await turn.say(f"you said {turn.text}")


async def scenario(server, url):
    async with connect_runner(url, agents={"echo": ScriptedAgent(echo)}) as runner:
        # Cut the link in the middle of a provision.
        gate = runner.gate("create", "web")
        provision = asyncio.create_task(server.ask("provision", container_name="web"))
        await gate.reached()
        await runner.cut()
        await gate.reached(2)  # The server has sent it again.
        gate.open()
        assert "error" not in await provision

        # Kill the runner. The next one has a new boot id, and finds the container.
        await runner.restart()
        await runner.wait_enrolled()
        assert server.enrolls[-1]["boot_id"] != server.enrolls[0]["boot_id"]
        assert server.enrolls[-1]["containers"] == ["web"]

        await server.ask("start", container_name="web", session_id="s1", agent="echo")
        await server.ask("prompt", session_id="s1", text="hello")
        assert await server.output.get() == "you said hello"


def test_my_server_survives_a_cut_and_a_restart():
    async def main():
        server = MyServer()
        async with serve(server.handle, "127.0.0.1", 0, subprotocols=["compass.v1"]) as listener:
            url = f"ws://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            await asyncio.wait_for(scenario(server, url), 60)

    asyncio.run(main())
