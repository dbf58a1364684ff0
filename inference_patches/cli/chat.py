"""`inference-patches chat`: answers go to stdout, and all else to stderr."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Callable

from inference_patches.client.connection import Connection
from inference_patches.client.conversation import Answer, Conversation
from inference_patches.errors import SetupError, printable

_HELP = """\
/new             start again
/retry           ask the last question again
/effort EFFORT   think less or more
/system TEXT     set the system prompt
/exit            or Ctrl-D
Ctrl-C stops an answer, and Alt-Enter starts a new line."""


def _aside(text: str, end: str = "\n") -> None:
    text = printable(text, kept="\n\t")
    print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end=end, file=sys.stderr)
    sys.stderr.flush()


def _show(text: str) -> None:
    """The model does not get to steer a terminal. A file gets what it wrote."""
    print(printable(text, kept="\n\t\u200d") if sys.stdout.isatty() else text, end="", flush=True)


def _answer(conversation: Conversation, question: str, answer: Answer) -> None:
    kind = None
    try:
        with contextlib.closing(conversation.ask(question, answer)) as pieces:
            for next_kind, text in pieces:
                if (kind, next_kind) == ("reasoning", "content"):
                    _aside("\n")
                if (kind := next_kind) == "content":
                    _show(text)
                else:
                    _aside(text, end="")
    finally:
        if kind:
            print(file=sys.stdout if kind == "content" else sys.stderr, flush=True)
            _aside(f"\n{answer.figures()}")
    if answer.finish == "length":
        _aside("The answer was cut short: the context or the server's limit is used up.")


def _checked_effort(typed: str, efforts: list[str]) -> str:
    if not efforts:
        raise SetupError("This model does not think, so it takes no effort.")
    if typed.lower() not in efforts:
        raise SetupError(f"This model's efforts are {', '.join(efforts)}.")
    return typed.lower()


def _prompt() -> Callable[[], str]:
    """Unlike `input`, it takes a paste of many lines as one question."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession[str]("> ", key_bindings=keys).prompt


def _converse(conversation: Conversation, efforts: list[str]) -> None:
    read, question, earlier = _prompt(), "", 0  # the last question, and the turns before it
    while True:
        try:
            line = read().strip()
            command, _, rest = line.partition(" ")
            if command in ("/exit", "/quit", "/bye"):
                return
            if command == "/new":
                question, conversation.turns = "", []
            elif command == "/effort":
                conversation.effort = _checked_effort(rest.strip(), efforts)
            elif command == "/system":
                conversation.system = rest.strip()
            elif (
                line.startswith("/") and line[1:].isalpha() and not (line == "/retry" and question)
            ):
                _aside(_HELP)
            elif line:
                if line != "/retry":
                    question, earlier = line, len(conversation.turns)
                del conversation.turns[earlier:]
                try:
                    _answer(conversation, question, answer := Answer())
                finally:
                    if answer.tokens:
                        conversation.turns.append((question, answer))
        except KeyboardInterrupt:
            pass
        except EOFError:
            return
        except SetupError as error:
            print(error, file=sys.stderr)
        print()


def run(options: Namespace) -> int:
    server = Connection(options.url, options.api_key)
    status = server.status()
    effort = options.effort and _checked_effort(options.effort, status["efforts"])
    conversation = Conversation(server, options.system, effort)
    if sys.stdin.isatty():
        _aside(f"{status['model']}, {status['context']:,} tokens of context. /help has commands.\n")
        _converse(conversation, status["efforts"])
    elif question := sys.stdin.buffer.read().decode("utf-8-sig", "replace").strip():
        _answer(conversation, question, Answer())
    else:
        raise SetupError("The input is empty. Pipe in a question, or run this in a terminal.")
    return 0
