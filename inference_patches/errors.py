"""The errors that users are meant to read."""


def printable(text: str, kept: str = "") -> str:
    """A file's text stays text: what would steer a terminal is spelt out, but for `kept`."""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


class SetupError(RuntimeError):
    """Something that was asked for cannot be set up. The message gives the cause and the cure."""

    def __str__(self) -> str:
        return printable(super().__str__(), kept="\n")


class CheckpointError(SetupError):
    """A checkpoint cannot be served as it is. The message names the file or tensor."""

    def __str__(self) -> str:
        return printable(super().__str__())


class PeerError(RuntimeError):
    """A rank did not arrive at an exchange. The message names it."""
