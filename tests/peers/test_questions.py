"""A step whose agent has asked a person waits, with no slot, until it is answered."""

import trio

from compass_runner import Outcome
from compass_runner.protocol.errors import Code
from compass_runner.protocol.plans import AnswerStep

from ..fleet.support import refusal, until
from .virtual import open_world


async def ask(world, turn, question="Which colour?"):
    """Ask, end the turn, and return the step once it waits."""
    assert "End your turn" in (await world.call(turn, "ask_person", question=question))["next"]
    turn.end()

    async def waiting():
        step = (await world.client.plan_steps(world.plan))[0]
        return step if step.question and step.question.text == question else None

    return await until(waiting)


async def test_waiting_is_free_for_an_answer_and_survives_the_server(
    tmp_path, monkeypatch, autojump_clock
):
    async with open_world(tmp_path, monkeypatch) as world:
        options = {"allow_questions": True, "max_peers": 0, "max_parallel": 1, "stall_timeout": 5}
        turn = await world.step("- Lead\n- Next\n", **options)
        step = await ask(world, turn)
        assert (step.waits_for, step.wait_message) == ("answer", "it asks: Which colour?")
        (await world.puppet.turn("Next")).end()
        await trio.sleep(30)
        world.first.kill()
        world.second.leads, world.client = True, world.second.client
        await world.home.kill()
        world.home.node = world.second
        await world.home.boot()

        await world.client.answer_step(world.plan, "lead", "Blue; $(not run).")
        second = await world.puppet.turn("The answer is:\n\nBlue; $(not run).")
        assert second.session == turn.session
        await ask(world, second, "Which shade?")
        await world.client.answer_step(world.plan, "lead", "Navy.")
        third = await world.puppet.turn("Navy.")
        assert all(each in third.text for each in ("Lead", "Which colour?", "Blue", "Which shade?"))
        third.end()
        await world.second.finish(world.plan)
        assert [each.attempts for each in await world.client.plan_steps(world.plan)] == [1, 1]


async def test_only_an_open_question_takes_an_answer(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        turn, client = await world.step(allow_questions=True), world.client
        early = await refusal(client.answer_step(world.plan, "lead", "Blue"))
        assert "has no open question" in early.message
        await world.call(turn, "ask_person", question="Which colour?")
        assert "already asked" in await world.call(turn, "ask_person", question="And why?")
        await ask(world, turn)  # The same question again is no error.

        for wrong in (
            client.approve_step(world.plan, "lead"),
            client.revise_step(world.plan, "lead", "x"),
        ):
            assert "plan answer lead TEXT" in (await refusal(wrong)).message
        empty = await refusal(client.answer_step(world.plan, "lead", " "))
        assert empty.code == Code.INVALID_ARGUMENT
        stale = await refusal(client._ask(AnswerStep(world.plan, "lead", "Blue", seen_seq=1)))
        assert "changed since you saw it" in stale.message

        await client.reject_step(world.plan, "lead", "no idea")
        async for _ in client.plan_events(world.plan, follow=True):
            pass
        [step] = await client.plan_steps(world.plan)
        assert (step.state, step.question) == ("failed", None)
        assert step.result.message == "it was rejected by the default account: no idea"


async def test_an_answer_outlasts_the_loss_of_the_container(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        await ask(world, await world.step(allow_questions=True))
        await world.client.remove(*world.home.engine.containers)
        await world.client.answer_step(world.plan, "lead", "Blue.")
        (await world.puppet.turn("Blue.")).end()
        await world.first.finish(world.plan)


async def test_a_secret_in_a_question_is_masked(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        await world.client.set_secret("KEY", "a-made-up-secret")
        turn = await world.step(allow_questions=True)
        await world.call(turn, "ask_person", question=f"Is a-made-up-secret {turn.token}?")
        turn.end()
        [said] = await until(lambda: world.first.told(world.plan, "step.needs_answer"))
        assert said == "it asks: Is *** ***?"


async def test_a_question_outlasts_a_refusal_by_the_provider(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        turn = await world.step(allow_questions=True)
        await world.call(turn, "ask_person", question="Drop\x1b[2J the\ntable?")
        turn.outcome = Outcome("error", message="429", extra={"cause": "quota"})
        turn.ended.set()
        [said] = await until(lambda: world.first.told(world.plan, "step.needs_answer"))
        assert said == "it asks: Drop [2J the table?"


async def test_a_command_cannot_ask(tmp_path, monkeypatch, autojump_clock):
    async with open_world(tmp_path, monkeypatch) as world:
        await world.first.finish(await world.first.submit("true", allow_questions=True))
        assert world.gateways == {}
