"""Says so when hardly any draft is accepted. Until vLLM does: the answers stay right."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.log import logger

_ROUNDS = 2000  # that are judged together
_POOR = 0.1  # accepted drafts a round. Working drafts get over 1.
_WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")  # these draft well only where text repeats


class Tally:
    def __init__(self) -> None:
        self._rounds, self._accepted, self._was_poor = 0, 0, False

    def add(self, accepted: int) -> None:
        self._rounds, self._accepted = self._rounds + 1, self._accepted + accepted
        if self._rounds < _ROUNDS:
            return
        is_poor = self._accepted < _POOR * self._rounds
        if is_poor and not self._was_poor:
            logger.warning(
                "Only %d drafts were accepted in %d rounds, so speculation slows this server down. "
                "The draft may have been made for another model, or the model fine-tuned since; "
                "the requests' temperature may be very high; or the draft overflows FP16. "
                "`inference-patches bench round MODEL` compares the choices, and "
                "`--speculation off` serves without.",
                self._accepted,
                self._rounds,
            )
        self._rounds, self._accepted, self._was_poor = 0, 0, is_poor


def watch() -> None:
    tally = Tally()

    @patching.wrap(Scheduler, "make_spec_decoding_stats")
    def counting(count: Any, scheduler: Any, stats: Any, **drafts: Any) -> Any:
        if scheduler.vllm_config.speculative_config.method not in _WITHOUT_A_MODEL:
            tally.add(drafts["num_accepted_tokens"])
        return count(scheduler, stats, **drafts)
