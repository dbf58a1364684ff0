"""A model's speed on V100s, counted and never measured. See docs/design/estimates.md."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from inference_patches.checkpoints import footprint, names
from inference_patches.checkpoints.layout import Layout
from inference_patches.runtime.ranks.topology import Link, Wiring
from inference_patches.serving import v100_model
from inference_patches.serving.doctor.diagnosis import Diagnosis
from inference_patches.serving.doctor.sizing import Budget
from inference_patches.serving.v100_model import Matrix, Rates

_CONTEXT, _PROMPT = 1024, 8192
_COLLECTIVES_US = 100  # for the embedding and the logits
_ROPE_US = 3
_GDN_PREFILL_US = 0.033  # for a token in one value head
_SOFTMAX_BYTES = 6  # of a score
# Of a token in one layer's norms and activations.
_BYTES_PER_HIDDEN, _BYTES_PER_MLP = 24, 6
_EXPERT = re.compile(r"\.experts\b.*")
_JOINS_ANOTHERS_LAUNCH = re.compile(r"in_proj_ba$|\.gate$|shared_expert|\.indexer\.")


@dataclass
class _Work:
    """One rank's, for one client."""

    budget: Budget
    wiring: Wiring | None  # of the cards, if it is known
    has_channel: bool
    linears: list[Matrix]  # a launch each
    riders: list[Matrix]  # in the launch of another
    experts: list[Matrix]  # all of a layer
    hyper_connections: list[Matrix]  # each module's

    @property
    def _chosen_share(self) -> float:
        text = self.budget.text
        return float(text.num_experts_per_tok / text.num_experts) if self.experts else 0

    def _keys(self, context: float) -> float:
        return float(min(context, self.budget.text.indexer_budget or context))

    def _experts(self, rates: Rates, layer: Matrix, rows: int) -> float:
        touched = 1 - (1 - self._chosen_share) ** rows
        return rates.experts_step + touched * rates.reading(layer, 1)

    def step(self, rates: Rates, rows: int) -> float:
        budget, held = self.budget, self.budget.footprint
        time = sum(rates.linear(matrix, rows) for matrix in self.linears)
        time += sum(rates.reading(matrix, rows) for matrix in self.riders)
        time += sum(self._experts(rates, layer, rows) for layer in self.experts)
        time += len(self.hyper_connections) * rates.hyper_connection
        time += held.gdn_layers * rates.gdn(held.state_bytes, rows)
        cache = self._keys(_CONTEXT) * held.kv_values * budget.kv_itemsize
        time += held.attention_layers * (_ROPE_US + rates.attention(cache, rows))
        if budget.ranks > 1:
            summing = rates.summing(self.wiring if self.has_channel else None)
            time += 2 * budget.text.num_hidden_layers * summing + _COLLECTIVES_US
        return float(time)

    def round(self, rates: Rates) -> float:
        drafts, text = self.budget.drafts, self.budget.text
        head_bytes = drafts.head_bytes or self.budget.footprint.head_bytes
        head = Matrix(text.vocab_size * text.hidden_size / self.budget.ranks, head_bytes)
        held = drafts.footprint
        read = held.weight_bytes - (1 - self._chosen_share) * held.expert_bytes
        passes = 1 if held.window else drafts.deepest  # DFlash2 drafts a block at once
        drafting = passes * (rates.streaming(read) + rates.linear(head, 1))
        return self.step(rates, 1 + drafts.deepest) + drafting + drafts.deepest * rates.draft_step

    def prefill(self, rates: Rates) -> float:
        """For each token of a cold prompt."""
        budget, held, text = self.budget, self.budget.footprint, self.budget.text
        layers, hidden, ranks = text.num_hidden_layers, text.hidden_size, budget.ranks
        # The head, which is the last, takes only the last token.
        matrices = [*self.linears[:-1], *self.riders, *self.hyper_connections]
        time = sum(rates.prefill_linear(matrix, budget.chunk) for matrix in matrices)
        chosen = self._chosen_share * sum(layer.weights for layer in self.experts)
        time += 2 * chosen / rates.experts_matmul
        time += held.gdn_layers * _GDN_PREFILL_US * text.linear_num_value_heads / ranks
        streams, mlp = text.hc_count or 1, text.intermediate_size / ranks
        time += layers * rates.streaming(
            _BYTES_PER_HIDDEN * streams * hidden + _BYTES_PER_MLP * mlp
        )
        heads = held.attention_layers * text.num_attention_heads / ranks
        score = 4 * text.head_size / rates.matmul + rates.streaming(_SOFTMAX_BYTES)
        time += heads * self._keys((_PROMPT + budget.chunk) / 2) * score
        link = self.wiring.slowest_link if self.wiring else Link.HOST
        return float(time + (2 * layers * 2 * hidden / rates.nccl[link] if ranks > 1 else 0))


def _launches(layout: Layout, budget: Budget) -> dict[str, Matrix]:
    """By layer. Experts count as one for each block, and so does a hyper-connection."""
    sizes, sums = layout.sizes(), defaultdict[str, list[float]](lambda: [0, 0])
    for module, parts in layout.modules.items():
        if names.is_draft(module) or names.is_vision(module) or "embed" in module:
            continue
        shapes = [sizes.get(names.bare(f"{module}.{part}")) for part in {*parts, "weight"}]
        if weights := sum(math.prod(shape) for shape in shapes if shape and shape[1:]):
            layer = re.sub(r"(hyper_connection\w*)\..*", r"\1", _EXPERT.sub(".experts", module))
            total = sums[names.fused(layer)]
            total[0] += footprint.share(module, weights, budget.text, budget.ranks)
            total[1] += footprint.module_bytes(module, layout, budget.text, budget.ranks)
    return {names.bare(layer): Matrix(*total) for layer, total in sums.items()}


def _work(layout: Layout, budget: Budget, wiring: Wiring | None, has_channel: bool) -> _Work:
    work, launches = _Work(budget, wiring, has_channel, [], [], [], []), _launches(layout, budget)
    tied = budget.text.vocab_size * budget.text.hidden_size / budget.ranks
    head = launches.pop("lm_head", Matrix(tied, 2 * tied))
    for layer, matrix in launches.items():
        if _EXPERT.search(layer):
            work.experts.append(matrix)
        elif "hyper_connection" in layer:
            work.hyper_connections.append(matrix)
        elif _JOINS_ANOTHERS_LAUNCH.search(layer) or layer.endswith("conv1d"):
            work.riders.append(matrix)
        else:
            work.linears.append(matrix)
    work.linears.append(head)
    return work


def _a_second(times: tuple[float, float], digits: int = 0) -> list[int]:
    return [int(round(1e6 / time, digits)) for time in reversed(times)]


def estimate(
    diagnosis: Diagnosis, layout: Layout, budget: Budget, wiring: Wiring | None, has_channel: bool
) -> None:
    work = _work(layout, budget, wiring, has_channel)
    times = {"token": v100_model.span(lambda rates: work.step(rates, 1))}
    message = "an estimate, not measured: {:,} to {:,} tokens a second"
    message = message.format(*_a_second(times["token"]))
    if budget.drafts.footprint.weight_bytes:
        times["round"] = v100_model.span(work.round)
        rounds = " with no drafts, or {:,} to {:,} rounds of 1 to {} tokens with them"
        message += rounds.format(*_a_second(times["round"]), 1 + budget.drafts.deepest)
    prefill = _a_second(v100_model.span(work.prefill), -1)
    figures: dict[str, object] = {"prefill_tokens_per_s_range": prefill}
    for name, span in times.items():
        in_ms = [round(time / 1000, 1) for time in span]
        figures |= {f"{name}_ms": in_ms[-1], f"{name}_ms_range": in_ms}
    diagnosis.model["v100_estimate"] = figures
    message += "; a prompt of 8K at {:,} to {:,} tokens a second".format(*prefill)
    diagnosis.note("speed", "ok", message)
