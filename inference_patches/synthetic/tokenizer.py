"""A byte-level tokenizer of made-up words, with Qwen's special tokens and chat layout."""

import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
)
_SPACE = "\u0120"  # as the byte-level alphabet spells it
_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # which vLLM's parsers look up
CHAT_TEMPLATE = Path(__file__).with_name("chat_template.jinja")


def _merges() -> Iterator[tuple[str, str]]:
    """Syllables, then ever longer words of them."""
    letters = list(itertools.product("bdfghklmnprstvwz", "aeiou"))
    yield from letters
    stems = [_SPACE]
    while True:
        words = [(stem, "".join(syllable)) for stem in stems for syllable in letters]
        yield from words
        stems = ["".join(word) for word in words]


def write_tokenizer(folder: Path, size: int, beyond: int = 0) -> dict[str, int]:
    """Write `size` tokens, and return the ids of the special ones.

    So many longer words lie `beyond` the model's vocabulary, only to make the tokenizer larger.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = size - len(alphabet) - len(_MARKUP) - len(SPECIAL_TOKENS)
    merges = list(itertools.islice(_merges(), words + beyond))
    tokens = alphabet + ["".join(merge) for merge in merges]
    if beyond:
        tokens[-beyond:-beyond] = _MARKUP + SPECIAL_TOKENS
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(_MARKUP))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    }
    shutil.copyfile(CHAT_TEMPLATE, folder / CHAT_TEMPLATE.name)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
    return {token: tokenizer.get_vocab()[token] for token in SPECIAL_TOKENS}
