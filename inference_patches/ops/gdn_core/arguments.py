"""What a GDN layer's convolution and recurrence work on. See docs/design/gdn.md."""

from typing import NamedTuple

import torch


class Batch(NamedTuple):
    """The tensors are int32, and read on the device, so one captured graph serves any batch."""

    starts: torch.Tensor  # of each sequence's tokens, and the end of the last
    lengths: torch.Tensor  # of each context, which ends with those tokens
    tables: torch.Tensor  # [sequence, its slots in the cache]; negative for one that only pads
    accepted: torch.Tensor | None  # tokens of each sequence's last step; None without speculation
    drafts: torch.Tensor | None  # among its tokens now, or negative
    slot_tokens: int  # of context, after which a sequence moves on to its next slot
    longest: int  # the most tokens that a sequence has in this step


class Cache(NamedTuple):
    histories: torch.Tensor  # [slot, the last 3 inputs and one more for each draft, channel]
    states: torch.Tensor  # float32 or float16 [slot, head, value size, key size]
    gates: torch.Tensor | None = None  # float32 [slot, draft, head, 2], if there can be drafts


class Layer(NamedTuple):
    taps: torch.Tensor  # [channel, 4]
    log_rates: torch.Tensor  # float32 [head]: A_log
    decay_biases: torch.Tensor  # dt_bias


class ReplayedLayer(NamedTuple):
    cache: Cache
    taps: torch.Tensor
    tables: torch.Tensor  # int32 [request, its slots in the cache]


class Accepted(NamedTuple):
    """What came of the last step. The tensors behind the first have an int32 for each request."""

    requests: torch.Tensor  # int64: those to replay; a negative one only pads
    tokens: torch.Tensor  # that were accepted, the first included
    columns: torch.Tensor | None  # of the request's table, where the step ran; None: the first
    # Of its context. If given, only a state is made that ends a slot's tokens, and in that slot.
    lengths: torch.Tensor | None = None
    slot_tokens: int = 1


class Tokens(NamedTuple):
    """Each is [token, width], with any distance between tokens."""

    qkv: torch.Tensor
    b: torch.Tensor
    a: torch.Tensor


class OutputNorm(NamedTuple):
    z: torch.Tensor
    weight: torch.Tensor
    eps: float
    activation: str
