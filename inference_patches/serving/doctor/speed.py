"""A dense model's speed on V100s, counted and never measured. See docs/design/estimates.md."""

from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.serving.doctor.sizing import Budget

_BYTES_PER_US = 825e3
_LAYER_US = 28  # its launches, with their ramps and tails
_ALL_REDUCE_US, _NCCL_US = 4.7, 28  # with the norm; ours with no link
_HOP_US = {Link.NVLINK: 1.5, Link.PCIE: 2.5, Link.HOST: 6}
_SENDING_US = 1.7  # a token's packets to one peer, on PCIe
_COLLECTIVES_US = 100  # for the embedding and the logits
_VERIFYING = 1.15  # times a plain token
_DRAFT_US = 350  # beyond reading its weights


def _all_reduce_us(wiring: Wiring | None) -> float:
    if wiring is None:
        return _NCCL_US
    slowest = max(time for link, time in _HOP_US.items() if wiring.joined_by(link))
    if wiring.nvlink_pairs:
        return _ALL_REDUCE_US + _HOP_US[Link.NVLINK] + slowest + _SENDING_US
    far_peers = sum(wiring.link(0, peer) is not Link.NVLINK for peer in range(1, wiring.ranks))
    return _ALL_REDUCE_US + slowest + far_peers * _SENDING_US


def _token_us(budget: Budget, wiring: Wiring | None) -> float:
    held, layers = budget.footprint, int(budget.text["num_hidden_layers"])
    alone = (held.step_bytes + 2 * held.gdn_layers * held.state_bytes) / _BYTES_PER_US
    together = 2 * layers * _all_reduce_us(wiring) + _COLLECTIVES_US if budget.ranks > 1 else 0
    return alone + layers * _LAYER_US + together


def _drafting_us(budget: Budget) -> float:
    drafts = budget.drafts
    read = drafts.footprint.weight_bytes + (drafts.head_bytes or budget.footprint.head_bytes)
    passes = 1 if drafts.footprint.window else drafts.count  # DFlash2 drafts a block at once
    return passes * read / _BYTES_PER_US + drafts.count * _DRAFT_US


def estimate(diagnosis: Diagnosis, budget: Budget, wiring: Wiring | None) -> None:
    """For one client with a short context. `wiring` is the peer channel's, if there is one."""
    token = _token_us(budget, wiring)
    figures = {"token_ms": round(token / 1000, 1)}
    message = f"an estimate, not measured: about {1e6 / token:.0f} tokens a second"
    if budget.drafts.footprint.weight_bytes:
        whole = _VERIFYING * token + _drafting_us(budget)
        figures["round_ms"] = round(whole / 1000, 1)
        most = 1 + budget.drafts.count
        message += f" with no drafts, or {1e6 / whole:.0f} rounds of 1 to {most} tokens with them"
    diagnosis.model["v100_estimate"] = figures
    diagnosis.note("speed", "ok", message)
