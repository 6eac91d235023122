"""The game can be won against each wrong version, and against the real code it cannot."""

import importlib
import logging
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "examples" / "lessons"


@pytest.fixture
def play(monkeypatch, capsys):
    """Play with `player(screen)`, which is given what was printed since its last answer."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(logging, "disable", lambda: None)
    game = importlib.import_module("game")

    def play(player, *arguments):
        monkeypatch.setattr(sys, "argv", ["game.py", *map(str, arguments)])
        monkeypatch.setattr("builtins.input", lambda _: player(capsys.readouterr().out))
        return game.main(), capsys.readouterr().out

    return play


def follow_hints(screen):
    if hinted := re.search(r'Its next is "(.+)"', screen):
        return re.search(rf"^  (\d+)\. {re.escape(hinted[1])}$", screen, re.M)[1]
    assert "What happens next?" in screen and "shortest" not in screen
    return "h"


@pytest.mark.parametrize("lesson", range(1, 11))
def test_the_hints_lead_to_a_win(play, lesson):
    code, screen = play(follow_hints, lesson)
    assert (code, screen.split(",")[0]) == (0, "\nYou win")


@pytest.mark.slow
@pytest.mark.parametrize("lesson", range(1, 11))
def test_no_player_breaks_the_real_code(play, lesson):
    chance = random.Random(lesson)

    def guess(screen):
        assert "a lock" not in screen
        return chance.choice(re.findall(r"^  (\d+)\. ", screen, re.M))

    for _ in range(3):
        code, screen = play(guess, lesson, "--real")
        assert (code, screen.split(":")[0]) == (0, "\nThe rule held. There is no way")


def test_the_player_sees_who_holds_and_awaits_each_lock_and_slot(play):
    answers, screens = iter(["1", "2", "u", "what", "2", "q"]), []

    def scripted(screen):
        screens.append(screen)
        return next(answers)

    assert play(scripted, 6, "--real") == (1, "\nYou left before the end.\n")
    assert "the lock of web: held by provision web; awaited by provision web\n" in screens[2]
    assert "the limiter (1 of 2 slots): held by provision web\n" in screens[2]
    assert (screens[3], screens[5]) == (screens[1], screens[2])
    assert screens[4].startswith("Type a number")


def screens_of(play, typed, *arguments):
    answers, screens = iter([*typed, "q"]), []
    play(lambda screen: screens.append(screen) or next(answers), *arguments)
    return screens


def test_a_retry_is_shown_with_what_it_waits_for(play):
    screen = screens_of(play, "12", 2, "--real")[-1]
    assert "reload s1: waits for the first run of the same request\n" in screen
    assert "reload s1: waits for another task\n" in screen and "sleeps" not in screen


def test_there_is_nothing_to_undo_at_first(play):
    assert screens_of(play, "u", 2)[-1] == "There is nothing to undo.\n"


def test_the_lock_of_a_deletion_has_a_name(play):
    screen = screens_of(play, "12", 4, "--real")[-1]
    assert "a lock" not in screen and "the lock for deleting web: held by provision web" in screen


def test_the_page_shows_a_game_as_it_is_played():
    command = [sys.executable, "-X", "utf8", FOLDER / "game.py", "2"]
    done = subprocess.run(command, input="\n2\n", capture_output=True, encoding="utf-8")
    [shown] = re.findall(r"```text\n(Tasks\n.*?)```", (FOLDER / "README.md").read_text(), re.S)
    assert shown in done.stdout
    assert (done.returncode, done.stderr) == (1, "")
