"""What the checks found, and the settings that follow from it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from inference_patches.errors import SetupError, printable
from inference_patches.serving.arguments import Options

Status = Literal["ok", "warning", "fault"]


class Finding(NamedTuple):
    check: str
    status: Status
    message: str  # unless ok, the cause and then the cure


@dataclass
class Diagnosis:
    given: Options = field(default_factory=dict)  # the user's vLLM options
    speculation: str | None = None  # --speculation, as typed
    findings: list[Finding] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # ours, where none is given
    environment: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)  # the figures, for --json

    @property
    def effective(self) -> Options:
        return {**self.options, **self.given}

    def note(self, check: str, status: Status, message: str) -> None:
        self.findings.append(Finding(check, status, printable(message)))

    @contextlib.contextmanager
    def checking(self, check: str, status: Status = "fault") -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            self.note(check, status, str(error))

    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "fault"]
