"""The demo checkpoints, each written once into the user's cache."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from inference_patches.errors import SetupError


def _write(kind: str, folder: Path) -> None:
    # Imported late: transformers takes seconds.
    from inference_patches.synthetic import chat_demo, shapes, writer

    if kind == "chat":
        chat_demo.write_checkpoint(folder)
    else:
        writer.write_checkpoint(folder, shapes.DEMO)


def demo_checkpoint(kind: str) -> Path:
    # Named after the code that writes it, so that an upgrade never serves a stale one.
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.*")))
    cache = user_cache_path("inference-patches")
    folder = cache / f"demo-{kind}-{hashlib.sha256(code).hexdigest()[:8]}"
    try:
        if not folder.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                _write(kind, Path(scratch, "demo"))
                with contextlib.suppress(OSError):  # another start finished first
                    Path(scratch, "demo").rename(folder)
    except OSError as error:
        raise SetupError(
            f"The demo cannot be saved in {cache}: {error.strerror}. Set HOME or XDG_CACHE_HOME to "
            "a folder that this user can write."
        ) from error
    return folder
