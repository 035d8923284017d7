"""A model hub on loopback that speaks Hugging Face's API, and misbehaves when told to."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

PREFIX = "/mirror"  # as a mirror under a sub-path has
LFS_SUFFIXES = (".gguf", ".safetensors")


@dataclass(frozen=True)
class Seen:
    path: str
    range: str | None
    authorization: str | None


class Hub(ThreadingHTTPServer):
    """`repos` maps owner/repo to {path: bytes}.

    Each request for weights takes the next of `faults`: "ignore range", "drop" or "stall" (at half of the reply),
    "corrupt", an HTTP status, or None to behave. Each request to the API takes the next status of `api_faults`.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.repos, self.faults, self.api_faults, self.seen = {}, [], [], []
        self.gated_token = None  # the only token that may download
        self.cdn = None  # another Hub, which downloads are redirected to
        self.stalled, self.ending = threading.Event(), threading.Event()

    def add_folder(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def revision(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()

    def ranges(self, name):
        """The Range header of each request for a file."""
        return [each.range for each in self.seen if "/resolve/" in each.path and each.path.endswith(f"/{name}")]

    def handle_error(self, request, client_address):
        """Clients hang up in mid-reply on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.seen.append(Seen(path, self.headers["Range"], self.headers["Authorization"]))
        api = re.fullmatch(rf"{PREFIX}/api/models/([^/]+/[^/]+)(/tree/.*)?", path)
        file = re.fullmatch(rf"{PREFIX}/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path)
        if api and hub.api_faults:
            self.reply(hub.api_faults.pop(0))
        elif api and api[1] in hub.repos:
            described = _tree(hub.repos[api[1]]) if api[2] else {"id": api[1], "sha": hub.revision(api[1])}
            self.reply(200, json.dumps(described).encode())
        elif not file or file[3] not in hub.repos.get(file[1], {}) or file[2] != hub.revision(file[1]):
            self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        elif hub.gated_token and self.headers["Authorization"] != f"Bearer {hub.gated_token}":
            self.reply(403 if self.headers["Authorization"] else 401, headers={"X-Error-Code": "GatedRepo"})
        elif hub.cdn:
            self.reply(302, headers={"Location": hub.cdn.url + self.path.removeprefix(PREFIX)})
        else:
            fault = hub.faults.pop(0) if hub.faults and path.endswith(LFS_SUFFIXES) else None
            self.send_file(hub.repos[file[1]][file[3]], fault)

    def send_file(self, data, fault):
        if isinstance(fault, int):
            return self.reply(fault, headers={"RateLimit": '"resolvers";r=0;t=0'})
        if fault == "ignore range":
            return self.reply(200, data)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        body = data[first : last + 1]
        if fault == "corrupt":
            body = body[:-1] + bytes([body[-1] ^ 1])
        headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        self.reply(206, body, headers, sent=len(body) // 2 if fault in ("drop", "stall") else None)
        if fault == "stall":
            self.server.stalled.set()
            self.server.ending.wait()
        return None

    def reply(self, status, body=b"", headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])


def _tree(files):
    def entry(path, data):
        lfs = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 134}
        plain = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        return plain | {"lfs": lfs} if path.endswith(LFS_SUFFIXES) else plain

    return [entry(path, data) for path, data in files.items()]


@contextlib.contextmanager
def loopback_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.ending.set()
            hub.shutdown()
