"""moto's S3 server on loopback, behind a proxy that can fail."""

import logging
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from packing.storage.location import Location


@dataclass
class Fault:
    """It begins with the first request that matches, once one has matched `after`."""

    pattern: str  # of "METHOD /bucket/key"
    seconds: float
    after: str = ""
    status: str = "503 Service Unavailable"
    began: float | None = None
    refused: int = 0

    def refuses(self, request):
        if self.after:
            self.after *= not re.search(self.after, request)
        elif re.search(self.pattern, request):
            self.began = self.began or time.monotonic()
            self.refused += (down := time.monotonic() - self.began < self.seconds)
            return down
        return False


class Bucket:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.faults, self.moto = [], DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.name = f"bucket-{self.server.port}"

    def __call__(self, name):
        options = f"endpoint_override=127.0.0.1:{self.server.port}&scheme=http&region=us-east-1"
        return f"s3://test:test@{self.name}/{name}?{options}&allow_bucket_creation=true"

    def _answer(self, environ, start_response):
        for fault in self.faults:
            if fault.refuses(f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"):
                environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
                start_response(fault.status, [("Content-Length", "0")])
                return [b""]
        return self.moto(environ, start_response)


@contextmanager
def serving():
    bucket = Bucket()
    threading.Thread(target=bucket.server.serve_forever, daemon=True).start()
    Location.of(bucket("")).fs.create_dir(bucket.name)
    try:
        yield bucket
    finally:
        bucket.server.shutdown()
