"""Fields as people type them, and commands exactly as typed."""

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from compass_runner.plans.parser import assign_agents, decode, from_prompts, parse, waits_for
from compass_runner.protocol.errors import CompassError
from compass_runner.protocol.plans import DIALECTS, PlanOptions

FOREIGN = ("if", "When", "cwd", "working-directory", "verify", "runs-on", "continue-on-error")
OUTSIDE = ("/etc", "..", "a/../../b", ".", "~/x", "sub/.GIT/config", "a\\b")


def step(body):
    (only,) = parse("- Title\n" + "".join(f"  {line}\n" for line in body.split("\n")), "p").steps
    return only


@pytest.mark.parametrize(
    "line",
    ["run: x", "RUN:x", "**Run:** x", "**run**: `x`", "- run: x", "\t* __run__ : x", "**run: x**"],
)
def test_spellings(line):
    assert step(line).run == "x"


@pytest.mark.parametrize(
    "text",
    [
        "- run: x",
        "- [ ] **Run:** `x`",
        "- a\nrun: x",
        "1. a\n  - run: x",
        "1. a\n\n  run:\n  ```\n  x\n  ```",
        "-\ta\n\trun:\n\t```\n\tx\n\t```",
    ],
)
def test_layouts(text):
    assert [s.run for s in parse(text, "p").steps] == ["x"]


def test_settings():
    s = step("ID: `v1.2`\nagent: x\nRetries: 2\ntimeout: 1h 30m")
    assert (s.id, s.agent, s.retries, s.timeout) == ("v1.2", "x", 2, 5400)
    assert [step(f"timeout: {t}").timeout for t in ("90s", "90", "1.5 minutes")] == [90] * 3


@pytest.mark.parametrize(
    ("body", "command"),
    [
        (r"run: rm *.o _a_ **/b** \* &amp; <c>", r"rm *.o _a_ **/b** \* &amp; <c>"),
        ("run: echo `date`", "echo `date`"),
        ("run: `a  \tb\\`", "a  \tb\\"),
        ("run: `` echo `date` ``", "echo `date`"),
        ("run:\n`a`", "a"),
        ("run: a \\\n  -b &&\nc", "a \\\n  -b &&\nc"),
        ("run: cat <<'E'\nid: x\n\n- y\nE", "cat <<'E'\nid: x\n\n- y\nE"),
        ("run:\n```make\na:\n\tb \n\ncheck: c\n```", "a:\n\tb \n\ncheck: c"),
        ("run:\n\n````\n```\n````", "```"),
        ("- run:\n  ~~~\n  a\n  ~~~", "a"),
        ("run:\n\n    if a; then\n      b\n\n    fi", "if a; then\n  b\n\nfi"),
        ("run: |\n  # a\n  b", "# a\nb"),
        ("run: a\nThis takes a while.", "a"),
    ],
)
def test_commands_are_exact(body, command):
    parsed = step(body + "\ncheck: ok")
    assert (parsed.run, parsed.check) == (command, "ok")


@pytest.mark.parametrize(
    "body",
    [
        "Note: be brief",
        "https://example.com/run:1",
        "Agenda: none\nIdea: some\nFun: yes\nChecks: all of them\nAlter: it",
        "Then run: the tests",
        "```yaml\nrun: x\nchek: y\n```",
        "\n    run: x",
        "<!--\nrun: x\n-->",
    ],
)
def test_prose_is_prose(body):
    assert step(body).run is None


@pytest.mark.parametrize("title", ["Run: the whole suite", "agent: fix it", "retry: add backoff"])
def test_a_title_is_prose(title):
    (only,) = parse(f"- {title}", "p").steps
    assert (only.title, only.run, only.agent) == (title, None, None)


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("chek: x", 2, '"check:"'),
        ("**Chekc:** x", 2, '"check:"'),
        ("rnu: x", 2, '"run:"'),
        ("Depends on: x", 2, '"after:"'),
        ("time-out: 1s", 2, '"timeout:"'),
        ("check: a\nCheck: b", 3, "on line 2"),
        ("run:\ncheck: a", 2, "no command"),
        ("run: `a` and then `b`", 2, "backticks"),
        ("run: `a\nb`", 2, "backticks"),
        ("run: a\nb", 3, "unclear"),
        ("run: a\nB=1 c", 3, "unclear"),
        ("run: a\n  Rscript b.R", 3, "unclear"),
        ("run: a\nRscript b.R", 3, "unclear"),
        ("run: for a in b; do\necho a: b\ndone", 3, "unclear"),
        ("run: echo 'a\nAnd then some more.'", 2, "unfinished"),
        ("run:\n- `a`\n- `b`", 4, "unclear"),
        ("run:\n```\na\n```\n\n```\nb\n```", 7, "unclear"),
        ("run: a &&\ncheck: b", 2, "unfinished"),
        ("run: cat <<E\na", 2, "unfinished"),
        ("run:\n```\na", 3, "not closed"),
        ("run: a\nagent: x", 3, "both"),
        ("id: a b", 2, "cannot be an id"),
        ("id: " + "a" * 65, 2, "cannot be an id"),
        ("retries: -1", 2, "whole number"),
        ("timeout: 0s", 2, "90s"),
        ("timeout: 5ms", 2, "90s"),
    ],
)
def test_mistakes(body, line, words):
    with pytest.raises(CompassError) as caught:
        step(body)
    assert caught.value.message.startswith(f"p:{line}: ")
    assert words in caught.value.message


@pytest.mark.parametrize(
    "text", ["- a\n\ncheck: b", "- a\n\nSome text.\n\ncheck: `b`", "- [ ] a\n- check: b"]
)
def test_a_field_outside_its_step_is_not_lost(text):
    with pytest.raises(CompassError, match="outside any step"):
        parse(text, "p")


@given(st.lists(st.text("ab \t*_\\#-:<>`'\"1.[]\u2028\x0c"), min_size=1), st.sampled_from(" \t"))
def test_a_fence_holds_anything(lines, space):
    body = ["run:", "~~~", "x", *lines, "~~~"]
    text = f"-{space}a\n" + "".join(f"{space.replace(' ', '  ')}{line}\n" for line in body)
    assert parse(text, "p").steps[0].run == "\n".join(["x", *lines])


PIECES = [
    *"\n\n\n\t \u00a0`*a\\>",
    *["\n- ", "\n1. ", "\n  ", "\n  - ", "\n# ", "[ ] ", "[x] ", "```", "---", "<!--", "<<a"],
    *["run:", "check: ", "id: ", "after: ", "timeout: ", "retries: ", "agent: ", "1", "**"],
    *["needs: ", "env: ", "A=", "artifacts: ", "model: ", "lock: ", "[approval]", "Run: ", "[-] "],
    *["T001 ", "[P] ", "1.1 ", "\n## Task 1", "\n## 2. ", "Risks", "`accept: a`", "```ralph-task"],
]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=30).map("".join),
    st.just("auto") | st.sampled_from(DIALECTS),
)
def test_no_text_crashes_the_parser(text, dialect):
    try:
        plan = parse("- " + text, "p", PlanOptions(dialect=dialect))
    except CompassError as error:
        assert 1 <= int(error.message.split(":")[1]) <= len(text.splitlines()) + 1
    else:
        assert len(waits_for(plan)) == len(plan.steps)
        assert all(0 < len(s.id) <= 64 and s.title for s in plan.steps)


@given(st.binary())
def test_no_bytes_crash_the_decoder(data):
    try:
        assert "\r" not in decode(data, "p")
    except CompassError as error:
        assert error.message.endswith(("as UTF-8", "in a command"))


@pytest.mark.parametrize(
    ("body", "field", "value"),
    [
        (
            "env: A=1\n**Env:** `B=*.py`\nENV: C = 'x D=y'",
            "env",
            {"A": "1", "B": "*.py", "C": "x D=y"},
        ),
        ("env:\n- A=\n- B=$HOME -Dx=1", "env", {"A": "", "B": "$HOME -Dx=1"}),
        ("model: `vendor/big-2.5[1m]`", "model", "vendor/big-2.5[1m]"),
        ("Model: small", "model", "small"),
        ("Lock: db", "lock", "db"),
        ("artifacts: ./dist/, *.whl", "artifacts", ("dist", "*.whl")),
        ("Artifacts:\n- `my docs`\n- out/**", "artifacts", ("my docs", "out/**")),
        ("artifacts: `a,b`, c,d", "artifacts", ("a,b", "c", "d")),
        ("artifacts: [a, b]", "artifacts", ("a", "b")),
        ("approve: true", "approve", "start"),
        ("Approve: Land", "approve", "land"),
        ("approve: no", "approve", None),
    ],
)
def test_further_fields(body, field, value):
    assert getattr(step(body), field) == value


@pytest.mark.parametrize("line", ["needs: a, b", "needs: a b", "**Needs:** `a` and `b`"])
@pytest.mark.parametrize("rest", ["", "\n  run: x"])
def test_needs_is_after(line, rest):
    assert waits_for(parse(f"- c\n  {line}{rest}\n- a\n- b", "p"))["c"] == ["a", "b"]


@pytest.mark.parametrize(
    "line",
    [
        "Model: the User table",
        "Model: `User`",
        "Model: `models/user.py`",
        "needs: a running database",
        "Needs: care",
        "env: production",
        "Lock: the door first",
        "artifacts: the built wheel",
        "alter: the table",
        "mode: `fast`",
        "idx: 3",
    ],
)
def test_a_sentence_in_an_agents_step_stays_text(line):
    plain, second = (parse(f"1. x\n2. y\n   {each}", "p").steps[1] for each in ("", line))
    assert evolve(second, text="y") == plain


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        *((f"run: `x`\n{name}: y", 3, "would run without it") for name in FOREIGN),
        ("run: `x`\nNeeds: a database", 3, "no step has the id"),
        ("run: `x`\napprove: when I say so", 3, '"start" or "land"'),
        ("run: `x`\naprove: true", 3, '"approve:"'),
        ("run: `x`\nmodel: big", 3, "both"),
        ("run: `x`\nenv: production", 3, "NAME=value"),
        ("needs: nope", 2, "no step has the id"),
        ("approve: lnad", 2, '"start" or "land"'),
        ("env: A=1 B=2", 2, "line of its own"),
        ("env: A=\u201c1\u201d", 2, "curly"),
        ("env: A=1\nenv: A=2", 3, "already sets A"),
        ("lock: a\nlock: b", 3, "on line 2"),
        *((f"artifacts: {path}", 2, "cannot be an artifact") for path in OUTSIDE),
        ("artifacts: dist/a, ../b", 2, "cannot be an artifact"),
    ],
)
def test_mistakes_in_further_fields(body, line, words):
    test_mistakes(body, line, words)


def test_any_other_label_on_a_command_gets_a_warning():
    plan = parse("- Build\n  run: `make`\n  owner: web\n  Model: the big one", "p")
    assert [each.split(" is ")[0] for each in plan.warnings] == ['p:3: "owner:"', 'p:4: "Model:"']


def test_a_steps_field_wins_over_the_plans_default():
    options = PlanOptions(agent="x", check="c", retries=2, timeout=9, model="m")
    text = "- a\n- b\n  check: d\n  retries: 0\n  timeout: 1\n  model: n\n- run: x\n- c\n  agent: y"
    plans = parse(text, "p", options), from_prompts(["a"], options)
    steps = [step for plan in plans for step in assign_agents(plan, options, None, "p").steps]
    assert [(s.check, s.retries, s.timeout, s.model) for s in steps] == [
        ("c", 2, 9, "m"),
        ("d", 0, 1, "n"),
        ("c", 2, 9, None),
        ("c", 2, 9, None),
        ("c", 2, 9, "m"),
    ]


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("needs: a, b", "after", ("a", "b")),
        ("artifacts: dist, build", "artifacts", ("dist", "build")),
        ("env: TO=the shop", "env", {"TO": "the shop"}),
    ],
)
def test_a_field_with_spaces_may_be_on_the_first_line(line, name, value):
    last = parse(f"- a\n- b\n- {line}\n  run: x", "p").steps[-1]
    assert (getattr(last, name), last.title) == (value, "x")


@pytest.mark.parametrize("name", ["when", "workdir", "working-directory", "runs-on", "depends_on"])
def test_another_tools_field_on_a_commands_first_line_is_refused(name):
    with pytest.raises(CompassError, match=f'p:1: "{name}:" is not a field'):
        parse(f"- {name}: app\n  run: x", "p")


@pytest.mark.parametrize(
    "line",
    ["verify: make test", "needs: a b", "artifacts: copy dist/a to S3", "approve: when I say so"],
)
def test_a_commands_title_that_may_be_a_field_gets_a_warning(line):
    plan = parse(f"- {line}\n  run: x\n- fix: a typo\n  run: y\n- Verify: it\n  run: z", "p")
    (warning,) = plan.warnings
    assert (plan.steps[0].title, warning[:4], "title" in warning) == (line, "p:1:", True)


@pytest.mark.parametrize("first", [" {}", "\n  {}"])
@pytest.mark.parametrize("bullet", ["", "- "])
def test_a_list_goes_on_in_the_lines_indented_under_it(first, bullet):
    env, paths = first.format("A=1"), first.format("dist")
    s = step(f"env:{env}\n  {bullet}B=2 3\nartifacts:{paths}\n  {bullet}out\n  Not a path\nrun: x")
    assert (s.env, s.artifacts) == ({"A": "1", "B": "2 3"}, ("dist", "out"))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        *((f"env: {x}", "line of its own") for x in ("`A=1`, `B=2`", "`A=1` `B=2`", "A=1,B=2")),
        *((f"env: {x}", "in quotes") for x in ("A=1 # why", "A=`date`", "`A=1` (why)")),
        *((f"artifacts: {x}", "braces") for x in ("*.{a,b}", "`*.{a,b}`", "a, !a/x")),
    ],
)
def test_a_value_that_would_be_taken_too_literally_is_refused(body, words):
    test_mistakes(body, 2, words)


@pytest.mark.parametrize("value", ["a=1,b=2", "info,db=debug", "#fff", "'1 # `x`,B=2'"])
def test_a_variable_may_hold_what_looks_like_syntax(value):
    assert step(f"env: A={value}").env == {"A": value.strip("'")}
