"""A secret is masked before it is spooled, however it is split or escaped."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compass_runner.agents.masking import MASK, Masker
from compass_runner.runner.spool.recorder import LogRecorder

from .looking import output, turn
from .test_spool import files

# Few characters, so that secrets overlap each other and the text around them.
TEXT = st.text('ab"\\/\n é😀<', max_size=6)
SECRETS = st.lists(TEXT.filter(str.strip), min_size=1, max_size=3)
SPELLINGS = (
    lambda value: value,
    lambda value: json.dumps(value)[1:-1],
    lambda value: json.dumps(value, ensure_ascii=False)[1:-1],
    lambda value: json.dumps(value)[1:-1].replace("/", "\\/"),
)


class Entries(list):
    def add(self, entry, checkpoint=False):
        self.append(entry)


def recording(*secrets):
    masker, entries = Masker(), Entries()
    masker.learn(secrets)
    return LogRecorder(entries, masker), entries


def recorded(secrets, reads):
    recorder, entries = recording(*secrets)
    sink = recorder.text("output")
    for text in reads:
        sink.write(text)
    sink.close()
    return "".join(entry["text"] for entry in entries)


@given(SECRETS, st.data())
def test_no_split_or_spelling_lets_a_secret_through(secrets, data):
    forms = [spell(secret) for secret in secrets for spell in SPELLINGS]
    text = "".join(data.draw(st.lists(TEXT | st.sampled_from(forms), max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    masked = recorded(secrets, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])])
    assert not [form for form in forms if form in masked]
    assert masked == recorded(secrets, [text]) == recorded(secrets, text)


@given(st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3), st.text("abc"))
def test_exactly_the_characters_of_secrets_are_taken_out(secrets, text):
    starts = [
        (at, each) for each in secrets for at in range(len(text)) if text.startswith(each, at)
    ]
    hidden = {at + offset for at, each in starts for offset in range(len(each))}
    rest = "".join(character for at, character in enumerate(text) if at not in hidden)
    assert recorded(secrets, text) == recorded(secrets, [text])
    assert recorded(secrets, text).replace(MASK, "") == rest


@given(st.lists(TEXT), TEXT)
def test_text_that_only_begins_like_a_secret_is_unchanged(reads, beginning):
    assert recorded([beginning + "z"], reads) == "".join(reads)


@pytest.mark.parametrize(
    ("secret", "printed"),
    [
        ("a&b<é>", r"a\u0026b\u003cé\u003e"),
        ("clé", r"cl\u00E9"),
        ("one\ntwo", "one\r\ntwo"),
        (" padded\n", "padded"),
    ],
)
def test_other_programs_spellings(secret, printed):
    assert recorded([secret], f"[{printed}]") == f"[{MASK}]"


@pytest.mark.parametrize(
    ("secrets", "printed", "shown"),
    [
        (["hunter2", "2fast"], "hunter2fast", MASK),
        (["abc", "cde", "efg"], "abcdefg", MASK),
        (["abcde", "bc", "ef"], "abcdef", MASK),
        (["abca"], "abcabca", MASK),
        (["one", "two"], "onetwo", MASK * 2),
    ],
)
def test_secrets_that_overlap_are_masked_as_one(secrets, printed, shown):
    text = f"[{printed}]"
    assert recorded(secrets, [text]) == recorded(secrets, text) == f"[{shown}]"


def test_an_endless_overlap_is_not_held_in_memory():
    masker, held = Masker(), ""
    masker.learn(["abab"])
    for _ in range(50):
        safe, held = masker.split(held + "ab")
        assert safe == "" and len(held) < 8
    assert masker.mask(held) == MASK


def test_a_secret_on_the_border_of_two_entries():
    padding = "x" * (16 * 1024 - 2)
    assert recorded(["hunter2"], [f"{padding}hunter2"]) == padding + MASK


def test_every_field_is_masked_but_our_own():
    recorder, entries = recording("out", "")
    recorder.record("output", turn_id="out", data={"out": ["out", 1, None]})
    recorder.text("output", stream="stdout", title="out").write("text")
    assert entries == [
        {"type": "output", "turn_id": "out", "data": {MASK: [MASK, 1, None]}},
        {"type": "output", "stream": "stdout", "title": MASK, "text": "text"},
    ]


async def test_neither_a_secret_nor_its_old_value_reaches_the_disk(rig):
    rig.set_secrets({"KEY": "hunter2"})
    await rig.session("c", "s")
    await turn(rig, "s", "echo $KEY")
    rig.set_secrets({"KEY": "hunter3"}, signal="s")
    await rig.settle()
    await turn(rig, "s", "echo $KEY hunter2")
    assert output(rig, "s") == "***\n*** ***\n"
    (path,) = files(rig._harness.spool)
    assert b"hunter" not in path.read_bytes()
