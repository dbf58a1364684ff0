"""A report's JSON as a page of Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tabulate import tabulate

from inference_patches.errors import printable
from inference_patches.reporting import estimates

Json = Mapping[str, Any]
_TIGHTEST_LAYERS = 3
# What would end a cell, or begin a link, an image, a tag, an entity, code or emphasis.
_MARKUP = re.compile(r"[\\|<\[\]`*~&$@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|:(?=//)", re.IGNORECASE)


def _cell(value: object) -> str:
    text = "" if value is None else printable(str(value).replace("\n", " "))
    return _MARKUP.sub(r"\\\g<0>", text)


def _table(rows: Iterable[Json]) -> str:
    cells = [{name: _cell(value) for name, value in row.items()} for row in rows]
    lines = tabulate(cells, headers="keys", tablefmt="github", disable_numparse=True).splitlines()
    rule = "|---" * (lines[1].count("|") - 1) + "|"
    head, _, *body = (" ".join(line.split()) for line in lines)  # a long message would pad them all
    return "\n".join([head, rule, *body])


def _machine(result: Json) -> Iterator[str]:
    yield _table(result["checks"])


def _self_checks(result: Json) -> Iterator[str]:
    yield _table(result["summary"])
    if others := [check for check in result["checks"] if check["status"] != "ok"]:
        yield _table(others)


def _headroom(result: Json) -> Iterator[str]:
    yield "The layers that come nearest to FP16's limit of 65,504:"
    peaks = sorted(result["layers"], key=lambda layer: -(layer["largest"] or float("inf")))
    yield _table(
        layer | {"largest": "overflow" if layer["largest"] is None else f"{layer['largest']:,.1f}"}
        for layer in peaks[:_TIGHTEST_LAYERS]
    )


def _kernels(result: Json) -> Iterator[str]:
    yield f"µs on {result['device']}. The estimate for a V100 was never measured."
    yield _table(
        {
            "case": row["case"],
            "here": row["ours_us"],
            "only reading, here": row.get("floor_us"),
            "our estimate for a V100": "{:.1f} to {:.1f}".format(*estimate),
        }
        for row in result["rows"]
        if (estimate := estimates.v100_microseconds(row["case"]))
    )


def _rounds(result: Json) -> Iterator[str]:
    yield _table(result["rows"])


# By step, its title and what writes its section.
_SECTIONS = {
    "doctor": ("Versions, cards and links", _machine),
    "verify": ("Self-checks", _self_checks),
    "bench linear": ("Linears", _kernels),
    "bench decode": ("The all-reduce, with no link", _kernels),
    "bench attention": ("Attention", _kernels),
    "verify range": ("Headroom in FP16", _headroom),
    "bench round": ("Rounds", _rounds),
}


def render(report: Json) -> str:
    steps = report["steps"]
    parts = [
        "# inference-patches report",
        _table([{name: value for name, value in report.items() if name != "steps"}]),
        _table(
            {"step": name, **{k: v for k, v in s.items() if k != "result"}}
            for name, s in steps.items()
        ),
    ]
    for name, step in steps.items():
        if step["result"]:
            title, section = _SECTIONS[name]
            parts += [f"## {title}", *section(step["result"])]
    return "\n\n".join(parts) + "\n"
