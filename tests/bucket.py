"""moto's S3 server on loopback, behind a proxy that can refuse requests."""

import logging
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from packing.storage.location import Location

# pyarrow itself resends a request that gets a 503, for about 6 s of real time. It reports this status at once.
OUTAGE = "507 Insufficient Storage"


@dataclass
class Fault:
    """Refuses the next `times` requests that match `pattern`, once a request has matched `after`."""

    pattern: str  # searched in "METHOD /bucket/key"
    times: float
    after: str = ""
    status: str = OUTAGE
    refused: int = 0

    def refuses(self, request):
        if self.after:
            if re.search(self.after, request):
                self.after = ""
            return False
        if self.refused >= self.times or not re.search(self.pattern, request):
            return False
        self.refused += 1
        return True


class Bucket:
    def __init__(self):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.faults = []
        self.requests = []  # each is "METHOD /bucket/key", and the Range header if it has one
        self._lock = threading.Lock()
        self._moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.name = f"bucket-{self.server.port}"

    def __call__(self, name):
        """Return the URI of a name in this bucket."""
        options = f"endpoint_override=127.0.0.1:{self.server.port}&scheme=http&region=us-east-1"
        return f"s3://test:test@{self.name}/{name}?{options}&allow_bucket_creation=true"

    def _answer(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        with self._lock:
            self.requests.append((request, environ.get("HTTP_RANGE")))
            fault = next((fault for fault in self.faults if fault.refuses(request)), None)
        if fault is None:
            return self._moto(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start_response(fault.status, [("Content-Length", "0")])
        return [b""]


@contextmanager
def serving():
    bucket = Bucket()
    threading.Thread(target=bucket.server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    Location.of(bucket("")).fs.create_dir(bucket.name)
    try:
        yield bucket
    finally:
        bucket.server.shutdown()
