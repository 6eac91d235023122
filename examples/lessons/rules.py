"""What `check.py` requires of each exercise. You need not read this to do one.

A case calls the learner's code, and plays everything around it. Whatever would take time waits at
a gate, so `explore` can try every order. A case looks only at what the code does, never at how.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner import SendFailed
from compass_runner.testing import Scheduler

MAX_NOTES = 8


class Trial:
    """One run of one case: its gates, what happened, and the first rule that was broken."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        #: The problem and a hint, once a rule is broken.
        self.broken: tuple[str, str] | None = None
        #: A case sets this to a function, which is called whenever every task is blocked.
        self.when_blocked: Callable[[], None] = lambda: None
        self._notes: list[tuple[int, str]] = []

    async def run(self, case, answer) -> None:
        async with trio.open_nursery() as self._nursery:
            await case(self, answer)
        if self.broken:
            raise AssertionError(self.broken[0])

    async def gate(self, name: str, may_raise: Exception | None = None) -> None:
        try:
            await self.scheduler.gate(name, may_raise=may_raise)
        finally:
            self.check_soon()

    def check_soon(self) -> None:
        async def check() -> None:
            await wait_all_tasks_blocked()
            self.when_blocked()

        self._nursery.start_soon(check)

    def require(self, kept: object, problem: str, hint: str) -> None:
        """End the run unless `kept` is true. It raises nothing, which the answer might catch."""
        if not (kept or self.broken):
            self.broken = problem, hint
            self._nursery.cancel_scope.cancel()

    def note(self, text: str) -> None:
        if not self.broken:
            self._notes.append((len(self.scheduler.order), text))

    def events(self) -> list[str]:
        """Return a numbered line for each choice, with what followed from it underneath."""
        lines = []
        for number, choice in enumerate([None, *self.scheduler.order]):
            lines += [f"  {number}. {choice}"] if choice else []
            notes = [f"       {text}" for at, text in self._notes if at == number]
            lines += notes[:MAX_NOTES]
            if more := len(notes[MAX_NOTES:]):
                lines.append(f"       ({more} more)")
        return lines


@dataclass(frozen=True)
class Exercise:
    rule: str
    cases: Sequence[Callable]
    deadlock_hint: str = "For each task that waits, ask which other task should wake it."


async def no_head_of_line(trial, answer, *, flood):
    server, commands = trio.open_memory_channel(1000)
    sent, begun, ended = [], [], []
    flood_ends = trio.Event()

    async def handle(command):
        trial.note(f"{command} begins")
        trial.require(command not in begun, f"{command} ran twice.", "Call handle once for each.")
        begun.append(command)
        await (flood_ends.wait() if flood else trial.gate(f"{command} ends"))
        ended.append(command)

    def all_have_begun():
        if waiting := [command for command in sent if command not in begun]:
            trial.require(
                False,
                f"{waiting[0]} has arrived, and waits for an earlier command to end.",
                "Give each command a task, in one nursery that is around the whole loop. "
                "A pool of any size is full once that many slow commands have arrived.",
            )

    async def send():
        if flood:
            await trial.gate("1000 slow commands arrive")
            for number in range(1, 1001):
                sent.append(f"command {number}")
                server.send_nowait(sent[-1])
            await trial.gate("they end")
            flood_ends.set()
        else:
            for name in ("big", "small", "tiny"):
                await trial.gate(f"provision {name} arrives")
                sent.append(f"provision {name}")
                server.send_nowait(sent[-1])
        server.close()

    trial.when_blocked = all_have_begun
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await answer.serve(commands, handle)
        trial.require(
            len(ended) == (1000 if flood else 3),
            "serve returned before every command had ended.",
            "Let the nursery wait for its tasks, and do not cancel it.",
        )


async def execute_once(trial, answer, *, requests):
    ledger = answer.Ledger()
    running, results, waiting = {}, {}, {}

    async def run(who, request_id):
        trial.note(f"{who} begins the work")
        trial.require(
            request_id not in running and request_id not in results,
            f"The work of one request id ran twice: {who} began it again.",
            "Record that the id is running before the first await, and make a retry wait for that "
            "run. A retry that wakes must look again, since another may have woken before it.",
        )
        running[request_id] = who
        try:
            await trial.gate(f"the work of {who} ends")
        finally:
            running.pop(request_id, None)
        results[request_id] = f"the result of {who}"
        return results[request_id]

    async def request(who, request_id):
        waiting[who] = request_id
        with trio.CancelScope() as scope:
            if who in ("the first request", "retry 1"):
                trial.scheduler.may(f"{who} is cancelled", scope.cancel)
            result = await ledger.once(request_id, partial(run, who, request_id))
            trial.require(
                request_id in results and result == results[request_id],
                f"once returned {result!r} to {who}, which is not the result of its work.",
                "A retry must wait for the result. If the run was cancelled, it must do the work.",
            )
        del waiting[who]

    def none_waits_for_another_id():
        for who, request_id in waiting.items():
            trial.require(
                request_id in running or request_id in results or not running,
                f"The work of another request id is running, and {who} waits for it.",
                "Keep one event or lock for each request id, and not one for all.",
            )

    trial.when_blocked = none_waits_for_another_id
    async with trio.open_nursery() as nursery:
        for who, request_id in requests.items():
            await trial.gate(f"{who} arrives")
            nursery.start_soon(request, who, request_id)


async def execute_once_with_no_value(trial, answer):
    ledger, runs = answer.Ledger(), []

    async def run():
        trial.note("the work runs, and returns None")
        trial.require(
            not runs,
            "The work of one request id ran twice, though it had returned None.",
            "None, 0 and '' are results too. Ask whether the id is `in` your dict of results.",
        )
        runs.append(None)

    for who in ("the first request", "a retry"):
        await trial.gate(f"{who} arrives")
        await ledger.once("7", run)


async def cause_first(trial, answer, *, ends_at_once):
    # The send for `status` is slow, so it fails too. `provision docs` never ends by itself.
    commands = ["provision web", "provision docs", *["status"] * ends_at_once]
    first = SendFailed("the first failure")
    broken, ended, returned = trio.Event(), trio.Event(), trio.Event()

    async def receive():
        await trio.lowlevel.checkpoint()
        if commands:
            return commands.pop(0)
        await ended.wait()
        raise trio.EndOfChannel

    async def handle(command):
        if command == "provision docs":
            await trio.sleep_forever()
        if command == "provision web":
            await trial.gate("provision web ends")
        return command

    async def send(result):
        if result == "status":
            await broken.wait()
            trial.note("the send for status fails too")
            raise SendFailed("a later failure")
        try:
            await trial.gate("sending its result", may_raise=first)
        except SendFailed:
            broken.set()
            if ends_at_once:
                trial.note("the stream ends")
                ended.set()
            raise

    async def close():
        await trial.gate("the stream ends")
        ended.set()

    trial.when_blocked = lambda: trial.require(
        returned.is_set() or not (broken.is_set() or ended.is_set()),
        "The connection is over, and serve is still running.",
        "Cancel the nursery when a send fails, and when the stream ends.",
    )
    raised = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(close)
        try:
            await answer.serve(SimpleNamespace(receive=receive, send=send), handle)
        except SendFailed as error:
            raised = error
        except ExceptionGroup as group:
            if group.split(SendFailed)[1] is not None:
                raise
            raised = group
        returned.set()
        nursery.cancel_scope.cancel()
    if not broken.is_set():
        trial.require(
            raised is None and ended.is_set(),
            "No send failed, and serve did not wait for the end of the stream and then return.",
            "Raise only if a send has failed.",
        )
        return
    trial.require(
        raised is not None,
        "A send failed, and serve returned as if the server had closed cleanly.",
        "A scope absorbs its own cancellation. Keep the error in a variable before you cancel, "
        "and raise it after the nursery's block, which the loop can leave in two ways.",
    )
    trial.require(
        not isinstance(raised, ExceptionGroup),
        "serve raised an ExceptionGroup, which `except SendFailed` does not catch.",
        "A nursery wraps whatever is raised inside it. Raise the error after its block.",
    )
    trial.require(
        raised is first,
        f"serve raised {raised!r}, which is not the first failure.",
        "Later errors are usually effects of the first. Keep the first, and raise that one.",
    )


async def no_leaks(trial, answer, *, engine_is_broken):
    state, ending_since = "absent", None
    error = OSError("the disk is full")

    async def create(name):
        nonlocal state
        await trial.gate(f"create {name}")
        state = "half made"

    async def commit(name):
        nonlocal state, ending_since
        await trio.sleep(300)
        try:
            await trial.gate(f"commit {name}", may_raise=error)
        except OSError:
            ending_since = trio.current_time()
            raise
        state = "made"

    async def destroy(name):
        nonlocal state
        trial.note(f"destroy {name} begins" + ", and the engine hangs" * engine_is_broken)
        trial.require(
            state != "absent",
            "provision destroyed a container that create had not made.",
            "If create does not end, there is nothing to destroy. Call it before the `try`.",
        )
        trial.require(
            state == "half made",
            f"provision destroyed a container that was {state}.",
            "Destroy it only if commit did not end. A `finally` also runs after a success.",
        )
        try:
            await trio.sleep(86_400 if engine_is_broken else 9.9)
        except trio.Cancelled:
            trial.note(f"destroy {name} is cancelled")
            raise
        state = "destroyed"

    def cut():
        nonlocal ending_since
        ending_since = trio.current_time()
        connection.cancel()

    with trio.CancelScope() as connection:
        trial.scheduler.may("the link is cut, which cancels provision", cut)
        try:
            engine = SimpleNamespace(create=create, commit=commit, destroy=destroy)
            await answer.provision(engine, "web")
        except OSError as raised:
            if raised is not error:
                raise
        except trio.TooSlowError:
            trial.require(
                False,
                "provision raised TooSlowError, which hides the error or the cancellation.",
                "Put the deadline around destroy only, and use move_on_after, which ends quietly.",
            )
        else:
            trial.require(
                state == "made",
                "provision returned as if it had made the container.",
                "After cleaning up, `raise` the error or the cancellation again.",
            )
    trial.require(
        state != "half made" or engine_is_broken,
        "provision has ended, and the half-made container is left behind.",
        "Inside a cancelled scope every await raises Cancelled, which is not an Exception. "
        "Shield destroy, and give it 10 s or more from when it begins.",
    )
    if ending_since is None:
        trial.require(
            state == "made",
            "provision gave up, though nothing had failed or been cancelled.",
            "Put the deadline around destroy only.",
        )
    else:
        took = trio.current_time() - ending_since
        trial.require(
            took <= 60,
            f"provision took {took:g} s to end after the error or the cancellation.",
            "Nothing outside can interrupt a shield. Shield only destroy, and give it a deadline.",
        )


@dataclass(frozen=True)
class Command:
    action: str
    container: str

    def __str__(self) -> str:
        return f"{self.action} {self.container}"


FLOOD = dict.fromkeys(f"prompt-{number} web" for number in range(1, 1201))


async def one_transition(trial, answer, *, messages):
    server, received = trio.open_memory_channel(len(messages))
    waiting, running, ended = [], {}, []

    async def handle(command):
        trial.note(f"{command} begins")
        name = command.container
        trial.require(command in waiting, f"{command} ran twice.", "Call handle once for each.")
        trial.require(
            name not in running,
            f"{command} began in the middle of {running.get(name)}.",
            "Keep one lock for each container, and hold it while the command runs.",
        )
        oldest = next((each for each in waiting if each.container == name), command)
        trial.require(
            command == oldest,
            f"{command} began before {oldest}, which arrived first.",
            "New tasks run in any order, and so do tasks that pass a checkpoint together. Let "
            "each task take the oldest command, and ask for its lock with no await in between.",
        )
        with suppress(ValueError):
            waiting.remove(command)
        running[name] = command
        if str(command) in FLOOD:  # A gate for each of these would give too many orders.
            await trio.lowlevel.checkpoint()
        else:
            await trial.gate(f"{command} ends")
        ended.append(running.pop(name))

    def none_waits_for_another_container():
        for command in waiting:
            trial.require(
                command.container in running,
                f"{command} waits, though nothing is running for its container.",
                "Keep one lock for each container, and never wait in the receive loop: "
                "not for a lock, and not for room in one container's channel.",
            )

    async def send():
        for message in messages:
            commands = [Command(*each.split()) for each in message]
            names = message if len(message) < 9 else [*message[:2], "...", *message[-2:]]
            await trial.gate(f"a message arrives: {', '.join(names)}")
            waiting.extend(commands)
            server.send_nowait(commands)
        server.close()

    trial.when_blocked = none_waits_for_another_container
    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await answer.serve(received, handle)
        trial.require(
            len(ended) == sum(map(len, messages)),
            "serve returned before every command had ended.",
            "Let the nursery wait for its tasks, and do not cancel it.",
        )


async def provision_cap(trial, answer, *, names):
    provisioner = answer.Provisioner()
    waiting, building, built = [], set(), set()

    async def build(name):
        trial.note(f"the build of {name} begins")
        trial.require(
            name not in building | built,
            f"{name} was built twice.",
            "Hold the container's lock from before you look in `built` until you add to it.",
        )
        building.add(name)
        trial.require(len(building) <= 2, "Three builds run at once.", "Build only with a slot.")
        await trial.gate(f"the build of {name} ends")
        building.remove(name)
        built.add(name)

    async def provision(name):
        waiting.append(name)
        await provisioner.provision(name, build)
        waiting.remove(name)
        trial.require(
            name in built,
            f"A provision of {name} returned before {name} was built.",
            "A second provision must wait for the first, as it does at the container's lock.",
        )

    def none_waits_without_need():
        for name in waiting:
            trial.require(
                name not in built,
                f"{name} is built, and a provision of it still waits.",
                "Take a slot only if there is something to build.",
            )
            trial.require(
                name in building or len(building) == 2,
                f"{name} waits, though only {len(building)} of the 2 slots is used for a build.",
                "A task that waits for a lock must hold no slot. Take the container's lock first.",
            )

    trial.when_blocked = none_waits_without_need
    async with trio.open_nursery() as nursery:
        for name in names:
            await trial.gate(f"provision {name} arrives")
            nursery.start_soon(provision, name)


async def no_self_deadlock(trial, answer, *, other):
    calls, running = [], []

    async def call(name):
        trial.note(f"{name} begins")
        trial.require(
            not running,
            f"{name} began in the middle of {''.join(running)}.",
            "Every call to the agent needs the lock. Let reload, refresh and stop take it once.",
        )
        trial.require(
            calls[-1:] != ["write_config"] or name == "restart",
            f"{name} came between the write_config and the restart of a refresh.",
            "Hold the lock across both, and restart in a way that does not take it again.",
        )
        calls.append(name)
        running.append(name)
        await trial.gate(f"{name} ends")
        running.remove(name)

    async def command(name):
        await trial.gate(f"{name} arrives")
        await getattr(container, name)()

    names = ("write_config", "restart", "stop")
    container = answer.Container(SimpleNamespace(**{name: partial(call, name) for name in names}))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(command, "refresh")
        nursery.start_soon(command, other)
    expected = ["write_config", "restart", "stop" if other == "stop" else "restart"]
    trial.require(
        sorted(calls) == sorted(expected) and calls[-1] != "write_config",
        f"A refresh and a {other} made these calls to the agent: {', '.join(calls) or 'none'}.",
        "refresh must call write_config and restart, reload must call restart, and stop stop.",
    )


async def bind_after_accept(trial, answer):
    sessions = answer.Sessions()
    error = OSError("the store is away")
    bound, launched = [], []

    async def resume(who):
        async def bind(session_id):
            nonlocal has_bound
            trial.note(f"{who} begins to bind")
            has_bound = True
            await trial.gate(f"the bind of {who}", may_raise=error)
            bound.append(who)

        async def launch(session_id):
            trial.note(f"{who} begins to launch")
            trial.require(who in bound, f"{who} launched before it had bound.", "Bind first.")
            trial.require(
                not launched,
                f"{who} launched a second agent for the session.",
                "A check is stale after the next await. Hold a lock from the check until the "
                "session is in `live`, or reserve the session before the first await.",
            )
            launched.append(who)
            await trial.gate(f"the launch of {who}")

        has_bound = False
        try:
            code = await sessions.resume("s1", bind, launch)
        except OSError as raised:
            if raised is not error:
                raise
            return
        trial.note(f"{who} returns {code!r}")
        trial.require(
            not has_bound or who in bound,
            f"The bind of {who} failed, and resume returned {code!r}.",
            "Pass on the error.",
        )
        expected = "OK" if who in launched else "ALREADY_RUNNING"
        trial.require(
            code == expected,
            f"{who} returned {code!r}, and not {expected!r}.",
            'Return "OK" if this call launched the agent, and otherwise "ALREADY_RUNNING".',
        )
        trial.require(
            who in launched or not has_bound,
            f"{who} was refused, and yet it has bound.",
            "Decide first, and then bind. Keep the decision true while you wait for the bind.",
        )
        trial.require(
            launched or who != "resume 3",
            f"{who} was refused, though the session is not running and nobody is starting it.",
            "If you reserve the session before the bind, undo that when the bind fails.",
        )

    async with trio.open_nursery() as nursery:
        await trial.gate("resume 1 arrives")
        nursery.start_soon(resume, "resume 1")
        await trial.gate("resume 2 arrives")
        nursery.start_soon(resume, "resume 2")
    await trial.gate("resume 3 arrives")
    await resume("resume 3")


async def never_block(trial, answer, *, batches):
    ready, claimed, running, done = [], [], [], []
    passes, claiming = 0, False
    all_done = trio.Event()

    async def claim():
        nonlocal claiming
        trial.require(
            not claiming,
            "Two calls to claim overlap, so both could take the same step.",
            "Keep the lock around the claim.",
        )
        claiming = True
        await trio.lowlevel.checkpoint()
        claiming = False
        if not ready:
            return None
        claimed.append(step := ready.pop(0))
        trial.note(f"{step} is claimed")
        trial.require(
            len(claimed) - len(done) <= 2,
            f"{step} was claimed while two other steps were claimed and not done.",
            "Count a step from its claim, under the lock, and end the pass if there is no room.",
        )
        return step

    async def perform(step):
        trial.require(
            step in claimed and step not in running + done,
            f"perform was called with {step!r}, which is not a step that waits to be done.",
            "Perform each step once. claim returns None if no step is ready.",
        )
        trial.note(f"{step} begins")
        running.append(step)
        await trial.gate(f"{step} ends")
        running.remove(step)
        done.append(step)
        if len(done) == sum(map(len, batches)):
            all_done.set()

    async def dispatch():
        nonlocal passes
        passes += 1
        await supervisor.dispatch()
        passes -= 1

    def nothing_waits_without_need():
        trial.require(
            not passes,
            "dispatch has not returned: it waits for a step.",
            "Start a worker in the supervisor's nursery. A nursery that dispatch opens would wait "
            "for it. If there is no room, end the pass, and do not wait for a slot.",
        )
        for step in ready + claimed:
            trial.require(
                step in running + done or len(running) == 2,
                f"{step} waits, though there is room for it.",
                "A pass that found no room has ended. Make another when a worker ends.",
            )

    trial.when_blocked = nothing_waits_without_need
    async with trio.open_nursery() as nursery:
        supervisor = answer.Supervisor(nursery, claim, perform)
        for batch in batches:
            await trial.gate(f"ready: {', '.join(batch)}")
            for step in batch:
                ready.append(step)
                nursery.start_soon(dispatch)
        await all_done.wait()
        await wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()  # An answer may keep workers that wait for more steps.


async def bounded_relay(trial, answer, *, link, provision, together=False):
    calling, begun, started, live = set(), set(), set(), set()
    connections, agent_has_ended = 0, False

    async def connect():
        nonlocal connections
        trial.note("the link is down" + f" for {link} s" * (link < math.inf))
        await trio.sleep(link)
        connections += 1

    async def run_peer(name, has_started):
        how_long = f"takes {provision} s" if provision < math.inf else "hangs"
        trial.note(f"the provision of {name} begins, and {how_long}")
        begun.add(name)
        live.add(name)
        trial.require(
            len(begun) <= connections, f"{name} was spawned with no link.", "Await connect first."
        )
        trial.require(
            len(live) <= 2,
            f"{name} is a third live peer.",
            "Count a peer from before its provision, with no await between the check and the "
            "count. Its place must stay taken when the call gives up.",
        )
        try:
            await trio.sleep(provision)
            started.add(name)
            has_started.set()
            await trio.sleep_forever()
        finally:
            live.remove(name)

    async def call(spawn_peer, name):
        calling.add(name)
        began, code = trio.current_time(), None
        with trio.move_on_after(61) as patience, suppress(trio.TooSlowError):
            code = await spawn_peer(name)
        calling.remove(name)
        took = trio.current_time() - began
        trial.require(
            not patience.cancel_called,
            f"The spawn of {name} has had no answer for over 60 s.",
            "Put one scope around all the waits. Timeouts for each wait add up.",
        )
        trial.note(f"the spawn of {name} ends after {took:g} s")
        trial.require(
            code in ("OK", "LATE", "FULL"),
            f'The spawn of {name} raised TooSlowError, or did not return "OK", "LATE" or "FULL".',
            'A failure is an answer too. Use move_on_after, and return "LATE" after its block.',
        )
        trial.require(
            name in live or name not in begun,
            f"The peer {name} ended with the call that spawned it.",
            "Start it in a nursery that lasts as long as the agent, and wait only for `started`.",
        )
        if code == "FULL":
            is_right = name not in begun and len(live | calling) >= 2
        elif code == "LATE":
            is_right = took >= 60 and link + provision > 60 and (name in begun or link > 60)
        else:
            is_right = name in started
        trial.require(
            is_right,
            f"The spawn of {name} returned {code!r} after {took:g} s, which is not what happened.",
            'Return "OK" once it has started, "LATE" at 60 s, and "FULL" without waiting for a '
            "place. A call that has started no peer must leave no place taken.",
        )

    async def agent(spawn_peer):
        nonlocal agent_has_ended
        async with trio.open_nursery() as calls:
            for name in "abc":
                await trial.gate(f"the agent spawns {name}")
                if together:
                    calls.start_soon(call, spawn_peer, name)
                else:
                    await call(spawn_peer, name)
        trial.note("the agent ends")
        agent_has_ended = True

    async with trio.open_nursery() as server_nursery:
        with trio.CancelScope() as session:
            trial.scheduler.may("the session is stopped", session.cancel)
            await answer.run_session(agent, connect, run_peer, server_nursery)
        trial.require(
            agent_has_ended or session.cancel_called,
            "run_session returned before the agent had ended.",
            "Await the agent, and cancel the peers after that.",
        )
        trial.require(
            not live,
            f"run_session has ended, and these peers are left behind: {', '.join(sorted(live))}.",
            "Open a nursery in run_session, and start the peers there. It waits until they have "
            "ended, however the agent ends.",
        )
        server_nursery.cancel_scope.cancel()


def cases(case, argument: str, *values: object) -> list[Callable]:
    return [partial(case, **{argument: value}) for value in values]


EXERCISES = {
    1: Exercise(
        "no-head-of-line",
        cases(no_head_of_line, "flood", False, True),
        "Leave the loop when the channel is closed, and let every task end.",
    ),
    2: Exercise(
        "execute-once",
        [
            *cases(
                execute_once,
                "requests",
                {"the first request": "7", "retry 1": "7", "retry 2": "7"},
                {"the first request": "7", "another request": "8"},
            ),
            execute_once_with_no_value,
        ],
        "A retry must be woken however the first run ends. Do that in a `finally`.",
    ),
    3: Exercise("cause-first", cases(cause_first, "ends_at_once", False, True)),
    4: Exercise("no-leaks", cases(no_leaks, "engine_is_broken", False, True)),
    5: Exercise(
        "one-transition and arrival-order",
        cases(
            one_transition,
            "messages",
            [["start web", "reload web", "stop web"]],
            [["start web"], ["reload web", "start docs"], ["stop web"]],
            [["start web", "reload web", "prompt web", "stop web", "remove web"]],
            [["start web", *FLOOD, "start docs"]],
        ),
    ),
    6: Exercise(
        "provision-cap",
        cases(provision_cap, "names", ["web", "web", "docs", "api"], ["web", "docs", "api", "web"]),
    ),
    7: Exercise(
        "no-self-deadlock",
        cases(no_self_deadlock, "other", "stop", "reload"),
        "Whoever holds the lock must not wait for a task that needs it. Move the work of reload "
        "to a method that takes no lock, and call that from both places.",
    ),
    8: Exercise("bind-after-accept", [bind_after_accept]),
    9: Exercise(
        "never-block",
        cases(never_block, "batches", [["build"], ["lint"], ["docs"]], [["build", "lint", "docs"]]),
    ),
    10: Exercise(
        "bounded-relay and peers-are-children",
        [
            partial(bounded_relay, link=math.inf, provision=5),
            partial(bounded_relay, link=40, provision=40),
            partial(bounded_relay, link=1, provision=math.inf),
            partial(bounded_relay, link=1, provision=58, together=True),
        ],
        "A nursery waits for its tasks, and a peer never ends by itself. Cancel the nursery when "
        "the agent has ended.",
    ),
}
