"""The demo checkpoint, written once into the user's cache."""

import contextlib
import hashlib
import tempfile
from pathlib import Path

from platformdirs import user_cache_path


def demo_checkpoint() -> Path:
    # Named after the code that writes it, so that an upgrade never serves a stale one.
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    cache = user_cache_path("inference-patches", ensure_exists=True)
    folder = cache / f"demo-{hashlib.sha256(code).hexdigest()[:8]}"
    if not folder.exists():
        from inference_patches.checkpoints import shapes, writer  # transformers takes seconds

        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            writer.write_checkpoint(Path(scratch, "demo"), shapes.DEMO)
            with contextlib.suppress(OSError):  # another start finished first
                Path(scratch, "demo").rename(folder)
    return folder
