"""The settings that point each coding agent at a server. None is written to a file."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

_PROVIDER = "inference-patches"
_KEY = "VLLM_API_KEY"


@dataclass(frozen=True)
class Target:
    url: str  # without /v1
    model: str
    context: int
    images: bool

    @property
    def output(self) -> int:
        """The longest reply. Agents keep that much of the context free."""
        return min(32_000, self.context // 6)


@dataclass(frozen=True)
class Settings:
    program: str
    package: str  # on npm
    arguments: list[str]
    variables: dict[str, str]

    def environment(self, key: str) -> dict[str, str]:
        """The key is never an argument, which `ps` would show. Agents insist on having one."""
        return self.variables | {_KEY: key or "none"}

    def shell_line(self, arguments: list[str]) -> str:
        """Which leaves the key to the shell."""
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        lines += [f'{_KEY}="${{{_KEY}:-none}}"', self.program]
        lines += [f"  {shlex.quote(word)}" for word in [*self.arguments, *arguments]]
        return " \\\n".join(lines)


def _claude(target: Target) -> Settings:
    roles = ("DEFAULT_OPUS_", "DEFAULT_SONNET_", "DEFAULT_HAIKU_", "SMALL_FAST_", "")
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **{f"ANTHROPIC_{role}MODEL": target.model for role in roles},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a changing first line would cost the cached prefix
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",  # or it rewrites the model in settings.json
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
        # The user's own account neither reaches this server, nor takes its place.
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_AUTH_TOKEN": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
    }
    # As an argument, since the `env` of the user's settings.json wins over the real environment.
    config = json.dumps({"env": variables, "apiKeyHelper": f"printenv {_KEY}"})
    return Settings("claude", "@anthropic-ai/claude-code", [f"--settings={config}"], {})


def _codex(target: Target) -> Settings:
    provider = f"model_providers.{_PROVIDER}"
    config = {
        "model": target.model,
        "model_provider": _PROVIDER,
        "model_context_window": target.context,
        "model_auto_compact_token_limit": target.context - target.output,
        f"{provider}.name": _PROVIDER,
        f"{provider}.base_url": f"{target.url}/v1",
        f"{provider}.wire_api": "responses",
        f"{provider}.env_key": _KEY,
        "web_search": "disabled",
        "analytics.enabled": False,
        "feedback.enabled": False,
        "check_for_update_on_startup": False,
        "features.apps": False,
        "features.plugins": False,
    }
    # JSON's strings, numbers and booleans are TOML's too.
    words = [f"--config={name}={json.dumps(v, ensure_ascii=False)}" for name, v in config.items()]
    return Settings("codex", "@openai/codex", words, {})


def _opencode(target: Target) -> Settings:
    model = {
        "limit": {"context": target.context, "output": target.output},
        "modalities": {
            "input": ["text", "image"] if target.images else ["text"],
            "output": ["text"],
        },
        "attachment": target.images,
    }
    config: dict[str, Any] = {
        "model": f"{_PROVIDER}/{target.model}",
        "small_model": f"{_PROVIDER}/{target.model}",
        "enabled_providers": [_PROVIDER],
        "share": "disabled",
        "provider": {
            _PROVIDER: {
                "npm": "@ai-sdk/openai-compatible",
                "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{_KEY}}}"},
                "models": {target.model: model},
            }
        },
    }
    variables = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        **{f"OPENCODE_DISABLE_{call}": "1" for call in ("AUTOUPDATE", "MODELS_FETCH")},
    }
    return Settings("opencode", "opencode-ai", [], variables)


AGENTS: dict[str, Callable[[Target], Settings]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
}


def settings(agent: str, target: Target, environment: Mapping[str, str]) -> Settings:
    """`environment` is the user's. A proxy in it must not stand between agent and server."""
    chosen = AGENTS[agent](target)
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        earlier = environment.get("no_proxy") or environment.get("NO_PROXY")
        hosts = ",".join(filter(None, [earlier, urlsplit(target.url).hostname]))
        chosen.variables.update(no_proxy=hosts, NO_PROXY=hosts)
    return chosen
