"""`inference-patches status`."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from inference_patches.client import activity
from inference_patches.client.connection import Connection
from inference_patches.errors import SetupError, printable

_FIRST_SECONDS = 0.3
_WATCH_SECONDS = 1
_CLEAR = "\x1b[H\x1b[J"


def _clauses(report: Mapping[str, Any], **forms: str) -> list[str]:
    return [form.format(report[name]) for name, form in forms.items() if report[name] is not None]


def _rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "server", report["url"]
    yield "model", report["model"]
    yield "context", f"{report['context']:,} tokens, {'with' if report['images'] else 'no'} images"
    if requests := report["requests"]:
        yield "requests", ", ".join(f"{count:,} {state}" for state, count in requests.items())
        speeds = _clauses(
            report,
            tokens_per_s="{:,.0f} tokens a second now",
            request_tokens_per_s="{:,.0f} for a request, on average",
        )
        yield "speed", "; ".join(speeds)
        uses = _clauses(
            report, cache_use="{:.0%} in use", cache_hit_rate="{:.0%} of prompt tokens were hits"
        )
        yield "cache", "; ".join(uses)
    else:
        yield "requests", "not counted, since the server has --disable-log-stats"
    rounds = _clauses(report, tokens_per_round="{:.2f} tokens a round")
    yield "speculation", "; ".join([report["speculation"], *rounds])
    for card in report["cards"]:
        used, total = card["used_bytes"] / 2**30, card["total_bytes"] / 2**30
        yield f"card {card['index']}", f"{used:.1f} of {total:.1f} GiB, {card['name']}"


def _shown(report: Mapping[str, Any], options: Namespace) -> str:
    if options.json:
        return json.dumps(report, indent=None if options.watch else 1)
    if "error" in report:
        return str(report["error"])
    return "\n".join(printable(f"{name:13}{fact}") for name, fact in _rows(report))


def run(options: Namespace) -> int:
    server = Connection(options.url, options.api_key)
    earlier, pause = server.status(), _FIRST_SECONDS
    while True:
        time.sleep(pause)
        try:
            later = server.status()
            report, earlier = activity.between(earlier, later), later
        except SetupError as error:
            if not options.watch:
                raise
            report = {"error": str(error)}  # a watch outlasts a restart
        shown, pause = _shown({"url": server.url} | report, options), _WATCH_SECONDS
        if options.watch and not options.json:
            shown = _CLEAR + shown if sys.stdout.isatty() else shown + "\n"
        print(shown, flush=True)
        if not options.watch:
            return 0
