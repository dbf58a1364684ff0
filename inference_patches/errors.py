"""The errors that users are meant to read."""


class SetupError(RuntimeError):
    """Something that was asked for cannot be set up. The message gives the cause and the cure."""


class CheckpointError(SetupError):
    """A checkpoint cannot be served as it is. The message names the file or tensor."""


class PeerError(RuntimeError):
    """A rank did not arrive at an exchange. The message names it."""
