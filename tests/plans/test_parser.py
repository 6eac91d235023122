"""Which text makes a step, its id, and its place in the order."""

import subprocess
import sys
from pathlib import Path

import pytest

from compass_runner.plans.parser import assign_agents, decode, from_prompts, parse, waits_for
from compass_runner.protocol.errors import Code, CompassError
from compass_runner.protocol.plans import PlanOptions

ROOT = Path(__file__).parents[2]


def waits(text):
    return waits_for(parse(text, "plan.md"))


def ids(text):
    return list(waits(text))


def refusal(function, *arguments):
    with pytest.raises(CompassError) as caught:
        function(*arguments)
    assert caught.value.code is Code.INVALID_ARGUMENT
    return caught.value.message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("- a\n- b\n\ntext\n\n* c", {"a": [], "b": [], "c": []}),
        ("1. a\n1. b\n\ntext\n\n7) c", {"a": [], "b": ["a"], "c": ["b"]}),
        ("# 1\n- a\n- b\n# 2\n## 3\n- c", {"a": [], "b": [], "c": ["a", "b"]}),
        ("One\n===\n- a\n\nTwo\n---\n- b", {"a": [], "b": ["a"]}),
        ("- a\n1. b\n- c", {"a": [], "b": ["a"], "c": ["b"]}),
        ("1. a\n2. b\n   after: none\n3. c", {"a": [], "b": [], "c": ["a", "b"]}),
        ("- a\n- b\n# 2\n- c\n  after: b", {"a": [], "b": [], "c": ["b"]}),
        ("- a\n  after: `b` and c\n- b\n- c", {"a": ["b", "c"], "b": [], "c": []}),
        ("- a\n  after:\n  - b\n  - c\n- b\n- c", {"a": ["b", "c"], "b": [], "c": []}),
        ("- a\n  after: b,\n    c\n- b\n- c", {"a": ["b", "c"], "b": [], "c": []}),
        ("1. [ ] a\n2. [x] b\n3. [ ] c", {"a": [], "b": [], "c": ["a"]}),
        ("1. x\n   - [ ] a\n   - [ ] b\n2. y\n   - [ ] c", {"a": [], "b": [], "c": ["a", "b"]}),
    ],
)
def test_order(text, expected):
    assert waits(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "---\ntags:\n- x\n---\n- a\n- b",
        "---\n- a\n---\n- b",
        "- a\n  - x\n    - y\n- b",
        "1. a\n  - x\n2. b",
        "- x\n- [ ] a\n  - [ ] y\n- [X] b",
        "```\n- x\n```\n> - [ ] y\n\n<!--\n- z\n-->\n- a\n- b",
        "<details>\n- a\n- b\n\n</details>",
        "- [a](x.md)\n- b",
        "\ufeff-\ta\r\n-\tb\r\n",
    ],
)
def test_what_is_a_step(text):
    assert ids(text) == ["a", "b"]


def test_text_and_context():
    plan = parse("---\nby: me\n---\n# Go\n- [x] **One**\n  - more\n- [ ] Two\n\nBe brief.", "p")
    assert [(s.title, s.text, s.line, s.ticked) for s in plan.steps] == [
        ("One", "**One**\n- more", 5, True),
        ("Two", "Two", 7, False),
    ]
    assert plan.context == "---\nby: me\n---\n# Go\n\nBe brief."


def test_ids_keep_other_scripts():
    assert ids("- Größe prüfen!\n- 修复 测试\n- हिन्दी") == ["größe-prüfen", "修复-测试", "हिन्दी"]


def test_ids_are_short_unique_and_stable():
    long = "Rewrite every last one of the many modules in the package "
    old = f"- {long}a\n- 🚀\n- Test\n# B\n- Test\n- Test\n"
    new = f"- {long}b\n- 🎉\n" + old.replace("# B", "# A\n- Test\n# B")
    assert len(set(ids(new))) == 8
    assert max(map(len, ids(new))) <= 64
    assert [ids(new)[n] for n in (2, 3, 4, 6, 7)] == ids(old)


def test_a_given_id_wins_over_a_made_one():
    made, given = parse("- a\n- b\n  id: a", "p").steps
    assert (given.id, given.named, made.named) == ("a", True, False)
    assert made.id.startswith("a-")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("# Only\nprose", 1, "no steps"),
        ("- build\n- b\n  after: biuld", 3, 'write "build"'),
        ("- a\n  id: x\n- b\n  id: x", 4, "taken by line 2"),
        ("- a\n  after: a", 1, "a -> a"),
        ("- a\n  after: c\n- b\n# 2\n- c", 1, "a -> c -> a"),
        ("- a\n-\n", 2, "nothing to do"),
        ("- a\n\n```\n- b", 3, "not closed"),
        ("- a\n\n<!--\n- b", 3, "not closed"),
        ("1. a\n\ntext\n2. b", 4, "blank line"),
        ("- a\n-[ ] b", 2, "not quite a list item"),
        ("- a\n\n• b", 3, "not quite a list item"),
        ("- " * 40 + "a\n- b", 1, "nested too deeply"),
        ("- a\n\u200b- b", 2, "not quite a list item"),
        ("1. a\n2.Build it", 2, "not quite a list item"),
        ("- a\n# Two\n    - b", 3, "indented as code"),
        ("- a\n\x1b[1m- b", 2, "escape code"),
        ("- a\n- b\0", 2, "U+0000"),
        pytest.param("- a" + "\n" * 200_001, 200_001, "200,000 lines", id="lines"),
    ],
)
def test_mistakes(text, line, words):
    message = refusal(parse, text, "plan.md")
    assert message.startswith(f"plan.md:{line}: ")
    assert words in message


def test_wide_headings_take_few_edges_and_few_words():
    plan = parse(
        "".join(f"# H\n- s{n}\n" if n % 500 == 0 else f"- s{n}\n" for n in range(1500)), ""
    )
    assert sum(map(len, [*(s.after for s in plan.steps), *plan.joins.values()])) == 2000
    assert waits_for(plan)["s1499"] == ["s500", "s501", "s502", "497 more"]


def test_a_long_cycle_is_found_and_shown_briefly():
    text = "1. first\n   after: s2999\n" + "".join(f"1. s{n}\n" for n in range(3000))
    message = refusal(parse, text, "p")
    assert "first -> s2999 -> s2998" in message
    assert len(message) < 300


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["- a", "# 一个计划\n- 修复一下测试\n"])
def test_decode(text, encoding, mark):
    assert decode((mark + text).replace("\n", "\r\n").encode(encoding), "p") == text


@pytest.mark.parametrize("data", [b"- a\n- caf\xe9", b"- a\n- b\0c"])
def test_decode_names_the_bad_line(data):
    assert refusal(decode, data, "p").startswith("p:2: ")


def test_prompts_are_not_markdown():
    prompts = [" - a\n  run: b\n", "echo *"]
    plan = assign_agents(from_prompts(prompts), PlanOptions(agent="shell"), ["shell"], "")
    assert [(s.id, s.text, s.after, s.run, s.agent) for s in plan.steps] == [
        ("1", prompts[0], (), None, "shell"),
        ("2", prompts[1], (), None, "shell"),
    ]
    assert "prompt 2 is empty" in refusal(from_prompts, ["a", " "])
    assert "--agent" in refusal(assign_agents, from_prompts(["a"]), PlanOptions(), None, "")


def test_agents_are_assigned():
    plan = parse("- [ ] a\n- [ ] b\n  agent: y\n- [ ] run: c\n- [x] d", "p")
    assert [s.agent for s in assign_agents(plan, PlanOptions(agent="x"), None, "p").steps] == [
        "x",
        "y",
        "shell",
        None,
    ]


@pytest.mark.parametrize(
    ("text", "default", "words"),
    [
        ("- a", None, "no agent"),
        ("- rm the old files", "shell", "is text"),
        ("- a\n  agent: shell", "x", "is text"),
        ("- a", "y", "choose from shell, x"),
    ],
)
def test_agents_are_refused(text, default, words):
    plan = parse("- run: true\n" + text, "p")
    message = refusal(assign_agents, plan, PlanOptions(agent=default), {"x", "shell"}, "p")
    assert message.startswith("p:2: ")
    assert words in message


def test_the_parser_loads_no_database():
    code = "import sys, compass_runner.plans.parser; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the example reads the git history")
def test_the_example_passes_its_checks_only_once_it_has_run(tmp_path):
    plan = parse(decode((ROOT / "examples/plan.md").read_bytes(), "p"), "p")
    assert waits_for(plan)["review"] == ["sizes", "functions", "churn"]
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path], check=True)
    for step in assign_agents(plan, PlanOptions(), ["shell"], "p").steps:
        codes = [
            subprocess.run(["sh", "-ec", script], cwd=tmp_path).returncode
            for script in (step.check, step.run, step.check)
        ]
        assert [code == 0 for code in codes] == [False, True, True]


@pytest.mark.parametrize("bullet", ["", "- "])
def test_a_dash_in_a_command_below_its_field_is_no_bullet(bullet):
    assert parse(f"- a\n  run:\n    {bullet}`expr 3 - 1`\n", "p").steps[0].run == "expr 3 - 1"
