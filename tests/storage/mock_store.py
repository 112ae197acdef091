"""A folder served on loopback as GCS, Azure and the hub serve files, with failures on demand.

It runs as a process of its own, because pyarrow holds the GIL during some of its requests to GCS.
"""

import hashlib
import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
DATE = "Thu, 01 Jan 2026 00:00:00 GMT"
FILES_PER_PAGE = 2


class MockStore:
    def __init__(self, port):
        self.port = port
        self.endpoint = f"http://127.0.0.1:{port}"

    def uri(self, kind, name):
        address = f"127.0.0.1:{self.port}"
        return {
            "gcs": f"gs://anonymous@bucket/{name}?endpoint_override={address}&scheme=http&retry_limit_seconds=0.001",
            "azure": f"abfs://account@{address}/container/{name}?enable_tls=false&credential_kind=anonymous",
            "hub": f"hf://datasets/org/corpus@{COMMIT}/{name}",
        }[kind]

    def fail(self, pattern, how):
        """Fail each request whose path and query match. `how` is a status, "drop", or "cut" for half an answer."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("PUT", "/", json.dumps([pattern, how]))
            connection.getresponse()

    def recover(self):
        self.fail("", None)


@contextmanager
def serving(folder):
    with subprocess.Popen([sys.executable, "-I", __file__, folder], stdout=subprocess.PIPE) as server:
        try:
            yield MockStore(int(server.stdout.readline()))
        finally:
            server.kill()


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.fault = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.failure = None
        self.send(200)

    def do_GET(self):
        pattern, how = self.server.fault
        self.failure = how if re.search(pattern, self.path) else None
        if self.failure == "drop":
            return self.connection.shutdown(socket.SHUT_RDWR)
        if isinstance(self.failure, int):
            return self.send(self.failure, headers={"x-ms-retry-after-ms": 1})

        path = unquote(urlsplit(self.path).path)
        if "/org/gone" in path:
            return self.send(404, headers={"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/"):
            return self.answer_hub_api(path)
        name = re.sub(r".*/(o|container|resolve/\w+)/", "", path)
        file = self.server.folder / name
        if not file.is_file():
            return self.send(404, headers={"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        if path.startswith("/storage/") and "alt=media" not in self.path:
            return self.send_json({"name": name, "bucket": "bucket", "size": str(len(content)), "generation": "1"})
        self.send_content(content)

    do_HEAD = do_GET

    def answer_hub_api(self, path):
        if "/tree/" not in path:
            return self.send_json({"id": "org/corpus", "sha": COMMIT})
        files = sorted(self.server.folder.iterdir())
        start = int(self.path.partition("start=")[2] or 0)
        stop = start + FILES_PER_PAGE
        page = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"} for file in files]
        link = {"Link": f'<http://{self.headers["Host"]}{path}?start={stop}>; rel="next"'} if stop < len(files) else {}
        self.send_json(page[start:stop], link)

    def send_content(self, content):
        headers = {
            "ETag": f'"{hashlib.sha1(content).hexdigest()}"',
            "Last-Modified": DATE,
            "x-ms-creation-time": DATE,
            "x-ms-blob-type": "BlockBlob",
            "x-ms-server-encrypted": "true",
        }
        wanted = self.headers.get("Range") or self.headers.get("x-ms-range")
        if not wanted:
            return self.send(200, content, headers)
        first, _, last = wanted.removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last or len(content)) + 1]
        self.send(206, part, headers | {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"})

    def send_json(self, value, headers=None):
        self.send(200, json.dumps(value).encode(), headers)

    def send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.failure == "cut" else body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder = Path(sys.argv[1])
    server.fault = ["", None]
    server.handle_error = lambda *_: None  # a client may hang up before it has the whole file
    print(server.server_port, flush=True)
    server.serve_forever()
