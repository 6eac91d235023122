"""A runner with its own agent. Start `compass-runner serve` and then this file, and try:

compass-runner provision box && session=$(compass-runner start box --agent shout)
compass-runner prompt "$session" "hello there"
"""

import trio

from compass_runner import ScriptedAgent, open_runner


async def shout(turn):
    await turn.say(f"{turn.text.upper()}!\n")


async def main():
    async with open_runner(agents={"shout": ScriptedAgent(shout)}) as runner:
        print(f"enrolled as {runner.runner_id} with the server on this machine", flush=True)
        try:
            await trio.sleep_forever()
        except KeyboardInterrupt:  # Leaving the block normally stops the sessions in order.
            print("stopping")


trio.run(main)
