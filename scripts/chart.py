"""Redraws the README's chart, docs/token.svg, from `bench token --json docs/token.json`."""

import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
SERVERS = {
    "ours": "inference-patches",
    "unfused": "the same, fusions off",
    "marlin": "stock vLLM with Marlin",
}


def draw(result: dict[str, Any], target: Path) -> None:
    rows = [row for row in result["rows"] if "client" in row["case"]]
    figure = Figure(figsize=(7.5, 1.2 + 0.8 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (server, legend) in enumerate(SERVERS.items()):
        times = {at: row[f"{server}_us"] for at, row in enumerate(rows) if f"{server}_us" in row}
        if times:
            places = [at + (place - 1) / 3.6 for at in times]
            bars = axes.barh(places, [1e6 / t for t in times.values()], 0.26, label=legend)
            axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set_yticks(range(len(rows)), [row["case"] for row in rows])
    axes.set(xlabel="tokens a second for each client", title=result["device"])
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(SERVERS), frameon=False)
    # The same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "token"}):
        figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads((DOCS / "token.json").read_bytes()), DOCS / "token.svg")
