"""A runner with its own agent. Start `compass-runner serve` and then this file, and try:

compass-runner provision box
compass-runner prompt "$(compass-runner start box --agent shout)" "hello there"
"""

import trio

from compass_runner import ScriptedAgent, open_runner


async def shout(turn):
    for word in turn.text.split():
        await turn.say(f"{word.upper()}!\n")


async def main():
    # With no URL and token, it finds the server on this machine, as `connect` does.
    async with open_runner(agents={"shout": ScriptedAgent(shout)}) as runner:
        print(f"enrolled as {runner.runner_id}", flush=True)
        await trio.sleep_forever()


trio.run(main)
