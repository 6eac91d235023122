import io

import rich.console

from compass_runner.cli.views.live import StepBoard, StepRow, draw


def frame(board, room):
    console = rich.console.Console(file=io.StringIO(), width=80)
    console.print(draw("plan.md", board.counts(), board.pick(room), console.width))
    return console.file.getvalue()


def test_ten_thousand_steps_fit_the_screen_with_the_busy_and_the_failed_first():
    board = StepBoard(StepRow(f"s{n}", "waiting") for n in range(10_000))
    for n in range(5000):
        board.put(StepRow(f"s{n}", "failed" if n == 7 else "done"))
    board.put(StepRow("s9000", "running", text="x" * 500))
    head, *rows, foot = frame(board, 4).splitlines()
    assert head == "plan.md  1 running, 1 failed, 4999 done, 4999 waiting"
    assert [row.split()[0] for row in rows] == ["s9000", "s7", "s4999", "s4998"]
    assert foot == " and 9996 more"


def test_a_row_shows_the_last_line_as_text():
    text = "first\n10%\r\x1b[31m[/red] :smile:\x1b[0m \x1b]0;t\x07\n\n"
    [_, row, _] = frame(StepBoard([StepRow("[b]", "running", text=text)]), 5).splitlines()
    assert row.split() == ["[b]", "running", "[/red]", ":smile:", r"\x1b]0;t\x07"]
