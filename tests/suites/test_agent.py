import codecs
import json
import lzma
import statistics

import pytest

from inference_patches.errors import SetupError
from inference_patches.suites.agent import replay, trace

STORED = [[{"added": [700, 9], "reply": [9, 5]}, {"added": [], "reply": [700]}], []]


@pytest.mark.parametrize(
    ("name", "store"),
    [("t.json", bytes), ("t.json.xz", lzma.compress), ("t.json", codecs.BOM_UTF8.__add__)],
)
def test_a_trace_is_renumbered_and_each_prompt_holds_the_earlier_turns(tmp_path, name, store):
    (tmp_path / name).write_bytes(store(json.dumps(STORED).encode()))
    (turns,) = trace.read(tmp_path / name)
    assert list(trace.requests(turns)) == [([0, 1], [1, 2]), ([0, 1, 1, 2], [0])]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.xz", "[]", "Cannot read"),
        ("t.json", "{", "no list of conversations"),
        ("t.json", '[[{"added": [1], "reply": ["a"]}]]', r"\[0, 0, 'reply', 0\]"),
        ("t.json", '[[{"added": [], "reply": [1, 2]}]]', "no prompt"),
        ("t.json", "[]", "no decoding"),
    ],
)
def test_a_bad_trace_gets_its_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        trace.read(tmp_path / name)


def test_a_token_continues_the_latest_of_the_longest_matches():
    text = [1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 6, 0, 1, 2, 3, 4, 6, 7]
    found = replay.continuations([trace.Turn(text[:9], text[9:])])
    assert [at for at, continues in enumerate(found) if continues] == [15, 16]


def test_the_made_up_trace_and_its_hits_are_like_the_recorded():
    (turns,) = trace.made_up()
    assert 90_000 < trace.longest([turns]) <= 100_000
    assert 60 < statistics.median(len(turn.reply) for turn in turns) < 120
    scripts = [fields["vllm_xargs"] for _, fields in replay.scripted([turns])]
    hits = [a == b for s in scripts for a, b in zip(s["reply"], s["guesses"], strict=True)]
    assert statistics.mean(hits) == pytest.approx(0.59 * 0.96 + 0.41 * 0.72, abs=0.01)
