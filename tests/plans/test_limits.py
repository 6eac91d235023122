"""A step is judged by when its turn ended, and by how much it wrote."""

import signal
import time

import pytest
import trio

from compass_runner._clock import timed_wait
from compass_runner.protocol.limits import MiB

from ..fleet.support import LOST_AFTER, open_fleet, until
from ..processes import PATIENCE, is_running
from ..processes import until as wait_for
from ..waiting import eventually
from .stack import hold_transcripts, open_stack
from .stack import until as until_exists


async def test_a_wait_during_which_the_process_was_paused_counts_for_nothing(autojump_clock):
    async def paused():
        autojump_clock.jump(30)

    assert await timed_wait(trio.sleep_forever, 0.2) == pytest.approx(0.2)
    assert await timed_wait(trio.sleep_forever, 60) == pytest.approx(0.5)
    assert await timed_wait(paused, 60) == 0


@pytest.mark.parametrize("sleep", [2, 5])
async def test_a_turn_that_ends_with_the_link_down(tmp_path, autojump_clock, either_runner, sleep):
    async with open_fleet(tmp_path) as (fleet, a, _):
        r1 = await fleet.runner("r1", a)
        plan = await a.submit(markdown=f"- Go\n  run: `sleep {sleep}`\n  timeout: 3s")
        await until(lambda: a.told(plan, "step.working"))
        r1.unplug()
        await trio.sleep(LOST_AFTER - 3)
        await r1.move(a)
        await until(lambda: a.told(plan, "plan.ended"))
        [step] = await a.client.plan_steps(plan)
    # A runner that lacks `begin` cannot say when the turn ended, and the step gets the benefit.
    late = sleep > 3 and either_runner == "begin"
    assert step.result.message == ("it ran past its timeout of 3 s" if late else None)


@pytest.mark.slow
async def test_a_turn_that_ended_in_time_and_was_stored_late(tmp_path, monkeypatch, either_runner):
    async with open_stack(tmp_path) as stack:
        heard, asked, call = hold_transcripts(monkeypatch), [], stack.server.runners.call

        async def counted(runner_id, body, *args):
            asked.append(body.kind)
            return await call(runner_id, body, *args)

        stack.server.runners.call = counted
        await stack.submit("- Go\n  run: `true`\n  timeout: 1s")
        await eventually(lambda: asked.count("status") == 3, 20)
        heard.set()
        [step] = await stack.finish()
    assert step.state == "done"
    [notice] = [each.message for each in stack.events if each.kind == "plan.notice"]
    assert "still being stored" in notice


@pytest.mark.slow
@pytest.mark.parametrize("field", ["run: `{}`", "run: `true`\n  check: `{}`"])
@pytest.mark.parametrize("script", ["yes", "yes | head -c 2000000"])
async def test_a_step_that_writes_too_much_fails_by_name(tmp_path, field, script):
    async with open_stack(tmp_path, spool_limit=MiB) as stack:
        plan = f"- Loud\n  {field.format(script)}\n- Quiet\n  run: `yes | head -c 500000`"
        loud, quiet = await stack.run(plan, max_output=MiB)
    assert (loud.state, quiet.state) == ("failed", "done")
    assert "passed the limit of 1 MiB" in loud.result.message
    assert "--max-output" in loud.result.message


@pytest.mark.slow
def test_a_turn_that_ends_while_run_is_paused_is_in_time(processes):
    folder = processes.cwd
    script = f"echo $$ > pid.new; mv pid.new pid; {until_exists(folder / 'go')}"
    (folder / "plan.md").write_text(f"- Go\n  run: `{script}`\n  timeout: 2s\n")
    run = processes.spawn("run", "plan.md")
    wait_for((folder / "pid").exists)
    run.send_signal(signal.SIGSTOP)
    paused_at = time.monotonic()
    (folder / "go").touch()
    wait_for(lambda: not is_running(int((folder / "pid").read_text())))
    wait_for(lambda: time.monotonic() > paused_at + 2.5)  # The real timeout has to pass.
    run.send_signal(signal.SIGCONT)
    assert run.wait(PATIENCE) == 0, run.errors


def test_run_takes_the_limit_as_a_flag(processes):
    loud = ("run", "--agent", "shell", "-p", "yes | head -c 2000000")
    assert "limit of 1 MiB" in processes.run(*loud, "--max-output", "1m", code=1).stderr
    assert "such as 512m" in processes.run(*loud, "--max-output", "lots", code=2).stderr
