"""The options of `vllm serve` whose values we never show."""

import re
from collections.abc import Sequence

NAMES = ("api_key", "hf_token")


def of(option: str) -> str | None:
    """The name, if this is one of them. Options may be abbreviated."""
    typed = option.removeprefix("--").replace("-", "_")
    return next((name for name in NAMES if typed and name.startswith(typed)), None)


def by_word(words: Sequence[str]) -> list[str | None]:
    """For each word that is a secret, or ends in one, its option."""
    found, option = [], None
    for word in words:
        name, is_joined, _ = word.partition("=")
        if is_option := word.startswith("-"):
            option = of(name)
        found.append(option if is_joined or not is_option else None)
    return found


def describe_unknown(words: Sequence[str]) -> str:
    """Only options are named: the word after a misspelt one may be a key."""
    options = [word.partition("=")[0] for word in words if re.match(r"--[a-z]|-\w{1,3}$", word)]
    return " ".join(options) or "a word that belongs to no option"


def require_expanded(key: str) -> None:
    """Anybody could guess the name of a variable."""
    if re.search(r"\$[{(]|^\$[A-Z_][A-Z0-9_]*$", key):
        raise ValueError(
            "a key reads like a variable that nothing has expanded. In a --config file write "
            "${NAME} alone, or give the key in VLLM_API_KEY"
        )
