"""The dispatcher by itself, with commands that are plain values."""

import math

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from compass_runner.core import BacklogExceeded, CauseScope, Dispatcher
from compass_runner.testing import run_seeded


class Script:
    """A connection that receives these batches or exceptions, and closes at time 100."""

    def __init__(self, *arrivals, send_takes=0):
        self.arrivals, self.send_takes, self.writes = list(arrivals), send_takes, []

    async def receive(self):
        await trio.sleep(1 if self.arrivals else 100 - trio.current_time())
        arrival = self.arrivals.pop(0) if self.arrivals else trio.EndOfChannel()
        if isinstance(arrival, Exception):
            raise arrival
        return arrival

    async def send(self, results):
        self.writes.append(list(results))
        await trio.sleep(self.send_takes)


async def sleep(seconds):
    await trio.sleep(seconds)
    return seconds


def name_error(command, error):
    return type(error).__name__


async def test_no_head_of_line_results_leave_as_commands_finish(autojump_clock):
    await Dispatcher(script := Script([30, 20], [1])).run(sleep, on_error=name_error)
    assert script.writes == [[1], [20], [30]]


@pytest.mark.parametrize("seed", range(10))
def test_arrival_order_commands_enter_the_handler_in_order(seed):
    entered = []

    async def handle(command):
        entered.append(command)

    async def main():
        await Dispatcher(script := Script(range(5), range(5, 9))).run(handle, on_error=name_error)
        assert (entered, script.writes) == (list(range(9)), [])

    run_seeded(main, seed)


async def test_contained_failure_an_exception_is_one_commands_result(autojump_clock):
    script = Script([5, -1])
    try:
        await Dispatcher(script).run(sleep, on_error=name_error)
    except ExceptionGroup as escaped:
        pytest.fail(f"it ended the dispatcher: {escaped.exceptions}")
    assert script.writes == [["ValueError"], [5]]


async def test_results_that_finish_during_a_send_share_the_next(autojump_clock):
    await Dispatcher(script := Script([1, 2, 3], send_takes=10)).run(sleep, on_error=name_error)
    assert script.writes == [[1], [2, 3]]


async def test_cause_first_a_failed_send_wins_over_the_end_of_stream(autojump_clock):
    closed = trio.Event()

    class Breaking(Script):
        async def receive(self):
            if self.arrivals:
                return await super().receive()
            await closed.wait()
            raise trio.EndOfChannel

        async def send(self, results):
            closed.set()
            raise trio.BrokenResourceError

    with pytest.raises(trio.BrokenResourceError):
        await Dispatcher(Breaking([1])).run(sleep, on_error=name_error)


@pytest.mark.parametrize("end", [trio.EndOfChannel(), OSError("reset")])
async def test_no_leaks_commands_and_background_end_before_run_does(autojump_clock, end):
    ended = []

    async def hang(name="background"):
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(5, shield=True):
                await trio.sleep(3)
            ended.append(name)

    try:
        await Dispatcher(Script(["command"], end)).run(hang, on_error=name_error, background=[hang])
    except OSError as error:
        assert error is end
    else:
        assert isinstance(end, trio.EndOfChannel)
    assert sorted(ended) == ["background", "command"]


async def test_too_many_running_commands_end_the_connection(autojump_clock):
    with pytest.raises(BacklogExceeded, match="2 commands unanswered"):
        await Dispatcher(Script([50] * 3), max_commands=2).run(sleep, on_error=name_error)


async def test_too_many_unread_results_end_the_connection(autojump_clock):
    script = Script(*[[0]] * 10, send_takes=math.inf)
    with pytest.raises(BacklogExceeded, match="not reading"):
        await Dispatcher(script, max_commands=2).run(sleep, on_error=name_error)


async def test_a_posted_message_goes_through_the_writer(autojump_clock):
    dispatcher = Dispatcher(script := Script())
    dispatcher.post("hello")
    await dispatcher.run(sleep, on_error=name_error)
    assert script.writes == [["hello"]]


async def test_a_cause_is_raised_even_if_the_block_reaches_no_checkpoint():
    with pytest.raises(KeyError), CauseScope() as scope:
        scope.cancel(KeyError())
        scope.cancel(ValueError())


async def test_a_cause_keeps_its_own_cause():
    cause = KeyError()
    cause.__cause__ = deeper = OSError()
    with pytest.raises(KeyError) as raised, CauseScope() as scope:
        scope.cancel(cause)
        await trio.sleep_forever()
    assert raised.value.__cause__ is deeper


async def test_an_outer_cancellation_passes_through_a_cause_scope():
    with trio.CancelScope() as outer, CauseScope() as scope:
        scope.cancel(KeyError())
        outer.cancel()
        await wait_all_tasks_blocked()
    assert outer.cancelled_caught


async def test_a_cause_does_not_hide_a_bug():
    with pytest.RaisesGroup(ZeroDivisionError), CauseScope() as scope:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            scope.cancel(KeyError())
            raise ZeroDivisionError


async def test_a_cause_keeps_the_error_that_it_was_raised_in_handling():
    cause = KeyError()
    cause.__context__ = handled = OSError()
    with pytest.raises(KeyError) as raised, CauseScope() as scope:
        scope.cancel(cause)
        await trio.sleep_forever()
    assert (raised.value.__context__, raised.value.__suppress_context__) == (handled, False)


async def test_contained_failure_also_beside_a_cancellation_in_one_group(autojump_clock):
    async def fail_in_clean_up():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    async def handle(command):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_in_clean_up)
            await trio.sleep_forever()

    errors = []
    with pytest.raises(OSError, match="reset"):
        await Dispatcher(Script([1], OSError("reset"))).run(
            handle, on_error=lambda command, error: errors.append(type(error))
        )
    assert errors == [KeyError]
