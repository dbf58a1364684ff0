"""What a server is doing, from two readings of its totals."""

from collections.abc import Mapping
from typing import Any


def _ratio(part: float, whole: float, digits: int) -> float | None:
    return round(part / whole, digits) if whole > 0 and part >= 0 else None


def between(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Averages are since the server's start. A figure with nothing to count yet is None."""
    facts = {name: later[name] for name in ("model", "context", "images", "speculation", "cards")}
    if not (totals := later["totals"]):  # --disable-log-stats
        rates = "tokens_per_s", "request_tokens_per_s", "tokens_per_round"
        return facts | dict.fromkeys(("requests", *rates, "cache_hit_rate", "cache_use"))
    written = totals["generated_tokens"] - (earlier["totals"] or totals)["generated_tokens"]
    # A request's first token ends its prefill.
    decoded = totals["finished_tokens"] - totals["finished"]
    return facts | {
        "requests": {state: int(totals[state]) for state in ("running", "waiting", "finished")},
        "tokens_per_s": _ratio(written, later["clock"] - earlier["clock"], 1),
        "request_tokens_per_s": _ratio(decoded, totals["decode_seconds"], 1),
        "tokens_per_round": _ratio(totals["rounds"] + totals["accepted"], totals["rounds"], 2),
        "cache_hit_rate": _ratio(totals["cached_tokens"], totals["prompt_tokens"], 3),
        "cache_use": round(totals["cache_use"], 3),
    }
