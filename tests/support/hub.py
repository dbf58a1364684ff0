"""A Hugging Face hub on loopback, with one model."""

import contextlib
import functools
import hashlib
import http.server
import json
import re
import shutil
import threading
from collections import Counter
from urllib.parse import urlsplit

from safetensors.torch import save_file

from tests.oracles import model as oracle

NAME, COMMIT, PASSWORD = "some/model", 40 * "a", "hunter2"


def in_unsloths_files(source, folder):
    """One large file, the draft layer in another, and an index of both."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = oracle.stored_tensors(source)
    places = {n: f"model{'_mtp' * n.startswith('mtp.')}.safetensors" for n in tensors}
    for file in set(places.values()):
        save_file({n: t.clone() for n, t in tensors.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        return body if self.command == "GET" else b""

    def _describe(self, path):
        listed = [
            {"type": "file", "path": name, "rfilename": name, "size": len(data), "oid": name}
            for name, data in self.server.files.items()
        ]
        model = {"id": NAME, "sha": COMMIT, "siblings": listed}
        self.wfile.write(
            self._reply(200, json.dumps(listed if "/tree/" in path else model).encode())
        )

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if f"/{NAME}" not in path:
            return self._reply(404, X_Error_Code="RepoNotFound")
        if path.startswith("/api/"):
            return self._describe(path)
        if (name := path.rpartition("/")[2]) not in hub.files:
            return self._reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        data, status, headers = hub.files[name], 200, {"ETag": hub.digest(name)}
        if span := re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content_Range"] = f"bytes {start}-{last}/{len(data)}"
            data, status = data[start : last + 1], 206
        body = self._reply(status, data, X_Repo_Commit=COMMIT, **headers)
        sent = body[: hub.stalls_after]
        hub.sent[name] += len(sent)
        self.wfile.write(sent)
        if len(sent) < len(body):
            hub.is_closing.wait()

    do_HEAD = do_GET


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.digest = functools.cache(lambda name: hashlib.sha256(self.files[name]).hexdigest())
        self.sent, self.stalls_after, self.is_closing = Counter(), None, threading.Event()
        self.environment = {
            "HF_ENDPOINT": f"http://user:{PASSWORD}@127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_TOKEN": f"hf_{PASSWORD}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


@contextlib.contextmanager
def serving(folder, home):
    with Hub(folder, home) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05]).start()
        try:
            yield hub
        finally:
            hub.is_closing.set()
            hub.shutdown()
