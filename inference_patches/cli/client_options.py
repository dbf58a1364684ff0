"""The arguments of the commands that talk to a running server."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable

from inference_patches.client.agents import AGENTS


def _add_address(parser: ArgumentParser, is_positional: bool = True) -> None:
    if is_positional:
        parser.add_argument("url", nargs="?", default=SUPPRESS, metavar="URL", help="as --url")
    parser.add_argument("--url", help="the server's address; default: http://127.0.0.1:8000")
    parser.add_argument("--port", dest="url", metavar="PORT", help="its port, on this machine")
    parser.add_argument("--api-key", metavar="KEY", help="its key; default: $VLLM_API_KEY")


def add_commands(command: Callable[[str, str], ArgumentParser]) -> None:
    chat = command("chat", "Talk to the running server, or pipe a question to it.")
    _add_address(chat)
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    chat.add_argument("--effort", help="how much to think, such as none, low or medium")

    status = command("status", "Show the running server's requests, speed, cache and cards.")
    _add_address(status)
    status.add_argument("--watch", action="store_true", help="again every second, until Ctrl-C")
    status.add_argument("--json", action="store_true", help="print JSON")

    launch = command("launch", "Start a coding agent on the running server.")
    launch.epilog = "Other arguments, and all after `--`, go to the agent."
    launch.add_argument("agent", choices=AGENTS)
    _add_address(launch, is_positional=False)
    launch.add_argument("--print", action="store_true", help="only show the settings")


def parse_launch(parser: ArgumentParser, words: list[str]) -> Namespace:
    end = words.index("--") if "--" in words else len(words)
    options, rest = parser.parse_known_args(words[:end])
    options.arguments = rest + words[end + 1 :]
    return options
