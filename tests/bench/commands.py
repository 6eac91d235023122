"""Commands a second through codec, ledger and host, beside echoes that only send the bytes back.

The command is a `cancel` of an idle session, each with a new id, so each is recorded.
"""

from contextlib import ExitStack
from statistics import median

from .driver import IN_FLIGHT, open_echo, open_runner
from .harness import Figure

ROUNDS = 5
BATCH = 64


class Contender:
    def __init__(self, driver, count, batch=1):
        self._driver, self._count, self._batch = driver, count, batch
        self._rates, self._costs = [], []
        driver.flood(driver.frames(4 * IN_FLIGHT, "cancel", session_id="idle"), batch)

    def run(self):
        frames = self._driver.frames(self._count, "cancel", session_id="idle")
        before = self._driver.cpu()
        self._rates.append(self._count / self._driver.flood(frames, self._batch))
        self._costs.append((self._driver.cpu() - before) / self._count)

    @property
    def rate(self):
        return median(self._rates)

    def __str__(self):
        return f"{self.rate:,.0f} a second ({median(self._costs) * 1e6:.1f} µs of CPU each)"


def compare(work, ours, name, peer, target=None):
    ratio = ours.rate / peer.rate
    wanted, met = ("", None) if target is None else (f"at least {target}", ratio >= target)
    return Figure(work, str(ours), f"{name}: {peer}", f"{ratio:.2f}", wanted, met)


def measure(scale):
    few, many = 1024 * scale, 4096 * scale
    with ExitStack() as stack:
        runners = [stack.enter_context(open_runner(batch=batch)) for batch in (False, True)]
        for runner in runners:
            runner.open_session("idle")
        asyncio_driver = stack.enter_context(open_echo("websockets"))
        contenders = single, trio_echo, batched, asyncio_echo, batched_echo = (
            Contender(runners[0], few),
            Contender(stack.enter_context(open_echo("trio-websocket")), few),
            Contender(runners[1], many, BATCH),
            Contender(asyncio_driver, many),
            Contender(asyncio_driver, many, BATCH),
        )
        for _ in range(ROUNDS):  # In turns, so that a busy moment falls on all alike.
            for contender in contenders:
                contender.run()
    alone = f"{ROUNDS * few:,} commands, one a message, {IN_FLIGHT} in flight"
    together = f"{ROUNDS * many:,} commands in batches of {BATCH}"
    return [
        compare(alone, single, "trio-websocket echo", trio_echo, 0.8),
        compare(together, batched, "asyncio `websockets` echo, unbatched", asyncio_echo, 1.25),
        compare("the same", batched, "that echo, batched, parsing nothing", batched_echo),
    ]
