import asyncio
import json

from websockets.asyncio.server import serve

from compass_runner.testing import connect_runner


def test_my_server_provisions_a_container():
    async def main():
        results = asyncio.Queue()

        async def my_server(socket):
            call = json.loads(await socket.recv())
            enrolled = {"reattached": False, "features": []}
            await socket.send(json.dumps({"call_id": call["call_id"], "enroll": enrolled}))
            await socket.send('{"request_id": "1", "provision": {"container_name": "web"}}')
            async for message in socket:
                results.put_nowait(json.loads(message))

        async with serve(my_server, "127.0.0.1", 0, subprotocols=["compass.v1"]) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with connect_runner(url):
                result = await asyncio.wait_for(results.get(), 30)
        assert result["provision"] == {"container_name": "web"}

    asyncio.run(main())
