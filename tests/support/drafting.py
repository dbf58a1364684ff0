"""A model whose text goes round a cycle of tokens, and drafts that know only that cycle.

The model leaves it at about every fifth token, where its context says so. So every number of
accepted drafts occurs, for MTP, DFlash2 and `suffix` alike.
"""

import json
import random
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from inference_patches.formats.quantize import quantize
from inference_patches.synthetic import shapes
from inference_patches.synthetic.drafter import write_drafter
from tests.oracles import model as oracle
from tests.support import served
from tests.support.checkpoints import altered, with_draft_layer

CYCLE = list(range(400, 416))
IN_THE_CYCLE = {"logit_bias": dict.fromkeys(map(str, CYCLE), 50)}
EMBEDDING = "model.language_model.embed_tokens.weight"
MASK = shapes.DEMO.vocabulary - 1
SMALL = shapes.DrafterShape(
    layers=2, mlp=512, query_heads=8, kv_heads=4, window=32, selector_rank=16, target_layers=(0, 3)
)
SUFFIX = ["--speculative-config", json.dumps({"method": "suffix", "num_speculative_tokens": 3})]
_PULL = 2.8  # toward the next token of the cycle, against noise of about 1


def follower(token):
    return CYCLE[(CYCLE.index(token) + 1) % len(CYCLE)]


def with_a_cycle(source, folder):
    """Its GDN states hardly decay, so a stale one shows many tokens later."""
    drafting = with_draft_layer(source, folder.with_name(f"{folder.name}-draft"))
    state = oracle.dequantized_state(source)

    def change(tensors, config):
        embedding, head = state[EMBEDDING], state["lm_head.weight"]
        tensors[EMBEDDING] = embedding.bfloat16()
        for token in CYCLE:  # the drafter's masks point at all of them
            head[follower(token)] += (_PULL * 2 * embedding[token] + 8 * embedding[MASK]) / 256
        tensors |= {f"lm_head.{part}": t for part, t in quantize(head, "fp8").items()}
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = torch.full_like(tensors[name], -6)

    return altered(drafting, folder, change)


def _changed_drafter(folder, change):
    write_drafter(folder, SMALL, shapes.DEMO)
    tensors = {name: t.float() for name, t in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: t.bfloat16() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def drafter_of_the_cycle(target, folder):
    def change(tensors):
        for name in [
            name for name in tensors if name.endswith(("o_proj.weight", "down_proj.weight"))
        ]:
            tensors[name] /= 100
        mask = oracle.stored_tensors(target)[EMBEDDING][MASK].float()
        tensors["candidate_selector.hidden_projection.weight"][:] = mask / 256
        for kind, tokens in (("predecessor", CYCLE), ("successor", list(map(follower, CYCLE)))):
            codebook = tensors[f"candidate_selector.{kind}_codebook"].zero_()
            codebook[tokens] = 8 * torch.eye(len(CYCLE))

    return _changed_drafter(folder, change)


def loud_drafter(folder):
    """Random, and with a stream far beyond FP16. Rounding it to FP8 changes nothing.

    Its matrices are E4M3 codes times a power of two, and so are its norms' weights, which go into
    them. Each 32nd column has the largest of both, so a row's scale is the same on every rank.
    """

    def change(tensors):
        generator = torch.manual_seed(3)
        for name, tensor in tensors.items():
            if name.endswith(("layernorm.weight", "hidden_norm.weight")):
                tensor.copy_(2.0 ** torch.randint(-1, 2, tensor.shape, generator=generator))[
                    ::32
                ] = 2
            elif tensor.ndim == 2 and not name.startswith("candidate_selector."):
                codes = (100 * torch.randn(tensor.shape, generator=generator)).clamp(-448, 448)
                codes[:, ::32] = 448 * codes[:, ::32].sign()
                is_loud = name.endswith(("o_proj.weight", "down_proj.weight", "fc.weight"))
                scale = 2.0 ** (-11 + 15 * is_loud - 2 * ("kernel_projection" in name))
                tensor.copy_(codes.to(torch.float8_e4m3fn).float() * scale)

    return _changed_drafter(folder, change)


def makers_drafter(folder):
    (packages,) = Path(sys.prefix, "dflash-0.1.0").glob("lib/*/site-packages")
    sys.path.append(str(packages))
    from dflash.model import DFlash2DraftModel

    return DFlash2DraftModel.from_pretrained(folder, dtype=torch.float32).eval()


def prompt(seed, length):
    return random.Random(seed).choices(CYCLE, k=length)


def continued(server, tokens, new_tokens, **request):
    """The tokens of each step, and all their log-probabilities."""
    request = {"temperature": 0, "logprobs": 0} | IN_THE_CYCLE | request
    choices = [c for _, c in server.timed_completion(new_tokens, prompt=tokens, **request)]
    return [choice["token_ids"] for choice in choices], served.sampled(choices)[1]
