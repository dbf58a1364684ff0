"""What agents ask of a server, and a script for a random checkpoint that lets it answer."""

import itertools
import json
import random
import secrets

import openai
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from inference_patches.formats.quantize import quantize
from tests.oracles import model as oracle
from tests.support import served

THOUGHT = ["The user", " wants the weather."]
CALL = ["<tool_call>", "\n<function=", "get_weather", ">\n<parameter=", "city", ">\n", "Paris"]
# After each of these tokens the model says the next.
SCRIPT = ["<think>", *THOUGHT, "</think>", *CALL, "\n</parameter>\n", "</function>\n"]
SCRIPT += ["</tool_call>", "<|im_end|>"]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"], "type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def add_script(folder):
    """Turns a random checkpoint's last words into those of the script, in place."""
    document = json.loads((folder / "tokenizer.json").read_text())
    words, merges = document["model"]["vocab"], document["model"]["merges"]
    specials = document["added_tokens"]
    new = [text for text in SCRIPT if text not in [token["content"] for token in specials]]
    for word in sorted(words, key=words.get)[-len(new) :]:
        del words[word], merges[-1]
    added = [specials[0] | {"content": text, "special": False} for text in new]
    document["added_tokens"] = [
        token | {"id": len(words) + at} for at, token in enumerate(added + specials)
    ]
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.save(str(folder / "tokenizer.json"))

    state = oracle.dequantized_state(folder)
    embedding_name = "model.language_model.embed_tokens.weight"
    embedding, head = state[embedding_name], state["lm_head.weight"]
    for token, following in itertools.pairwise(map(tokenizer.token_to_id, SCRIPT)):
        head[following] = embedding[token] / 32  # a logit of 8, against noise of about 1
        embedding[token] *= 30  # outweighs the layers
    changed = {f"lm_head.{part}": tensor for part, tensor in quantize(head, "fp8").items()}
    changed[embedding_name] = embedding.bfloat16()
    for file in folder.glob("*.safetensors"):
        tensors = {name: changed.get(name, t).clone() for name, t in load_file(file).items()}
        save_file(tensors, file, metadata={"format": "pt"})


def _chat(server, **request):
    client = openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=served.KEY,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )
    request.setdefault("messages", [{"role": "user", "content": "How warm is it?"}])
    model = client.models.list().data[0].id
    return client.chat.completions.create(model=model, temperature=0, max_tokens=64, **request)


def assert_serves_an_agent(server):
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
    choices = [chunk.choices[0] for chunk in _chat(server, tools=tools, stream=True)]
    thoughts = [getattr(choice.delta, "reasoning", None) or "" for choice in choices]
    pieces = [call.function for choice in choices for call in choice.delta.tool_calls or []]
    assert "".join(thoughts) == "".join(THOUGHT)
    assert not any(choice.delta.content for choice in choices)
    assert pieces[0].name == "get_weather"
    assert json.loads("".join(piece.arguments or "" for piece in pieces)) == {"city": "Paris"}
    assert choices[-1].finish_reason == "tool_calls"

    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    no_blanks = {str(token): -100 for token in server.post("/tokenize", prompt="\t \r\n")["tokens"]}
    message = _chat(server, response_format=schema, logit_bias=no_blanks).choices[0].message
    assert message.reasoning == "".join(THOUGHT)
    assert json.loads(message.content) in ({"city": "Paris"}, {"city": "Oslo"})


def assert_reuses_the_prefix(server, model, length=2600):
    """The second turn, once on the first's cache and once on none. It takes several chunks."""

    def turn(prompt, salt, new_tokens=8):
        reply = server.post(
            "/v1/completions",
            prompt=prompt,
            cache_salt=salt,
            max_tokens=new_tokens,
            temperature=0,
            ignore_eos=True,
            logprobs=20,
            return_token_ids=True,
            return_tokens_as_token_ids=True,
        )
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return (
            prompt + reply["choices"][0]["token_ids"],
            served.decode_tops(reply["choices"][0]),
            cached,
        )

    words = random.Random(1).choices(range(900), k=length + 30)
    warm, cold = secrets.token_hex(), secrets.token_hex()  # a server may be asked twice
    history, _, _ = turn(words[:length], warm, 40)
    tokens, tops, cached = turn(history + words[length:], warm)
    cold_tokens, cold_tops, cold_cached = turn(history + words[length:], cold)
    assert cached >= len(history) - 32 and cold_cached == 0
    assert tokens == cold_tokens
    pairs = zip(tops, cold_tops, strict=True)
    difference = max(abs(warm[t] - cold[t]) for warm, cold in pairs for t in warm.keys() & cold)
    error = served.errors(tops, oracle.log_probabilities(model, tokens[:-1])[-8:]).abs().max()
    print(f"{cached} tokens cached; differs from cold by {difference}, from FP32 by {error:.4f}")
    assert difference <= 0.01 and error <= served.TOLERANCE


def demo_cache(folder):
    """Puts the demo in `folder`, and leaves the hub's cache where it is."""
    return {"XDG_CACHE_HOME": str(folder), "HF_HOME": constants.HF_HOME}


def assert_knows_a_capital(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = _chat(server, messages=question).choices[0].message.content
    print(answer)
    assert "Paris" in answer
