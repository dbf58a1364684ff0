"""Rewrites the marked tables of measurements.md from one build's `bench --json` files.

A mark is `<!-- bench SUITE: PATTERN -->`, and its table has the cases that PATTERN matches. With
the groups `row` and `column`, it has our times alone, and their geometric mean against each peer.
"""

import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]
PAGE = Path(__file__).resolve().parents[1] / "docs" / "design" / "measurements.md"
MARKED_TABLE = re.compile(r"(<!-- bench (\w+): (.+) -->\n)(?:\|.*\n)+")
_HASH = re.compile(r"(?<=kernel hash\sis\s`)\w+")


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2f}" if value < 100 else f"{value:.0f}"


def _markdown(rows: list[Row]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    heads = [re.sub(r"_us$", ", µs", key).replace("_", " ") for key in keys]
    lines = [heads, ["---"] * len(keys), *([_cell(r.get(key, "")) for key in keys] for r in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _crossed(matches: list[tuple[re.Match[str], Row]]) -> list[Row]:
    table = []
    for name in dict.fromkeys(match["row"] for match, _ in matches):
        cells = {match["column"]: row for match, row in matches if match["row"] == name}
        line = {"case": name} | {f"{column}_us": row["ours_us"] for column, row in cells.items()}
        for peer in (key for key in next(iter(cells.values())) if key not in ("case", "ours_us")):
            ratios = (row["ours_us"] / row[peer] for row in cells.values())
            line[f"ours / {peer.removesuffix('_us')}"] = statistics.geometric_mean(ratios)
        table.append(line)
    return table


def rewritten(page: str, results: list[dict[str, Any]]) -> str:
    builds = {(result["device"].partition(" (")[0], result["kernel_hash"]) for result in results}
    if len(builds) != 1:
        sys.exit(f"The results must be of one card and one build, and are of {sorted(builds)}.")

    def table(marked: re.Match[str]) -> str:
        mark, suite, pattern = marked.groups()
        rows = [row for result in results if result["suite"] == suite for row in result["rows"]]
        matches = [(match, row) for row in rows if (match := re.fullmatch(pattern, row["case"]))]
        if not matches:
            sys.exit(f"No result of `bench {suite}` has a case like `{pattern}`.")
        is_crossed = "column" in re.compile(pattern).groupindex
        return mark + _markdown(_crossed(matches) if is_crossed else [row for _, row in matches])

    return _HASH.sub(results[0]["kernel_hash"], MARKED_TABLE.sub(table, page))


if __name__ == "__main__":
    results = [json.loads(Path(name).read_bytes()) for name in sys.argv[1:]]
    PAGE.write_text(rewritten(PAGE.read_text("utf-8"), results), "utf-8")
