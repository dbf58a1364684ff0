import json

import pytest

from inference_patches import suites
from scripts import chart, figures

TOKEN = json.loads((chart.DOCS / "token.json").read_bytes())


def page(mark):
    return f"The kernel hash\nis `0ld`.\n\n<!-- bench {mark} -->\n| old |\n|---|\n\n| kept |\n"


def test_a_table_and_the_hash_come_from_what_bench_wrote():
    text = figures.rewritten(page("token: 4 clients|top-k.*"), [TOKEN])
    assert f"`{TOKEN['kernel_hash']}`" in text and "old" not in text and "\n\n| kept |" in text
    heads, _, clients, sampler, _ = (line for line in text.splitlines() if line.startswith("|"))
    (row,) = (row for row in TOKEN["rows"] if row["case"] == "4 clients")
    assert heads.startswith("| case | ours, µs | unfused, µs |") and heads.endswith("vllm, µs |")
    assert clients.startswith(f"| 4 clients | {row['ours_us']:.0f} | {row['unfused_us']:.0f} |")
    assert heads.count("|") == clients.count("|") == sampler.count("|")
    assert figures.rewritten(text, [TOKEN]) == text


def test_a_count_has_no_decimals():
    rows = [{"case": "a", "ours_us": 2.0, "best_depth": 3}]
    assert "| a | 2.00 | 3 |" in figures.rewritten(page("token: a"), [TOKEN | {"rows": rows}])


def test_a_crossed_table_has_geometric_means():
    times = {"a M=8": 2.0, "b M=8": 8.0, "a M=16": 3.0, "b M=16": 3.0}
    rows = [{"case": case, "ours_us": time, "floor_us": 1} for case, time in times.items()]
    text = figures.rewritten(page("token: (?P<column>.) (?P<row>.+)"), [TOKEN | {"rows": rows}])
    assert "| case | a, µs | b, µs | ours / floor |" in text
    assert "| M=8 | 2.00 | 8.00 | 4.00 |\n| M=16 | 3.00 | 3.00 | 3.00 |" in text


@pytest.mark.parametrize(
    ("mark", "change", "message"),
    [
        ("token: .*", {"kernel_hash": "other"}, "one build"),
        ("token: .*", {"device": "Tesla V100 (sm_70 cubin)"}, "one card"),
        ("linear: .*", {}, "No result of `bench linear`"),
    ],
)
def test_mixed_or_missing_results_are_refused(mark, change, message):
    with pytest.raises(SystemExit, match=message):
        figures.rewritten(page(mark), [TOKEN, TOKEN | change])


def test_each_mark_of_the_page_has_a_table_and_a_suite():
    text = figures.PAGE.read_text("utf-8")
    marks = figures.MARKED_TABLE.findall(text)
    assert len(marks) == text.count("<!-- bench") > 0
    assert all(suites.find("bench", suite) for _, suite, _ in marks)
