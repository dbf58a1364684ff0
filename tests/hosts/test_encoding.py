"""A chat that is encoded message by message has the tokens of the whole."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import AutoTokenizer

START = "<|im_start|>"
# Qwen's tokenizer composes accents, and merges runs of white space.
PARTS = [
    START,
    "<|im_end|>",
    "<|im_",
    "start|>",
    "<think>",
    "\n",
    " ",
    "ba",
    " deki",
    "e",
    "\u0301",
]
texts = st.lists(st.sampled_from(PARTS) | st.text(max_size=3), max_size=30).map("".join)


@pytest.fixture(scope="module")
def encoding(host):
    from inference_patches.hosts.vllm.cache import encoding

    return encoding


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


@settings(max_examples=200)
@given(st.lists(texts, min_size=1, max_size=4), st.sampled_from([100, 2000, 10**6]))
def test_the_tokens_are_those_of_the_whole_text(encoding, tokenizer, additions, cache_bytes):
    assert encoding.always_cuts_at_messages(tokenizer)
    encoder, text = encoding.MessageEncoder(tokenizer, cache_bytes), ""
    for addition in additions:
        text += addition
        assert encoder.encode(text, None) == tokenizer.encode(text, add_special_tokens=False)


def test_only_what_is_new_to_a_salt_is_encoded(encoding, tokenizer):
    watched = mock.Mock(wraps=tokenizer)
    encoder, first, second = encoding.MessageEncoder(watched), f"{START}ba", f"{START}de"
    for text, salt in ((first, "a"), (first + second, "a"), (first + second, "a"), (first, "b")):
        encoder.encode(text, salt)
    assert [call.args[0] for call in watched.call_args_list] == [["", first], [second], ["", first]]


@pytest.mark.parametrize("token", ["x<|im", f"x{START}y", AddedToken("ba", single_word=True)])
def test_a_tokenizer_that_may_read_across_a_messages_start_is_left_alone(
    encoding, checkpoint, token
):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_tokens([token], special_tokens=True)
    assert not encoding.always_cuts_at_messages(tokenizer)
