"""An HTTP proxy in front of the test's own S3 server, which counts requests and spoils some."""

import http.client
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("500", "503", "no answer", "answer lost", "half a body")
"""With `answer lost`, the store has done what was asked. There is also `silence`, until a time-out."""


class Proxy(ThreadingHTTPServer):
    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.injected = Counter()
        self.fault = lambda method, path: None

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        if fault := self.server.fault(self.command, self.path):
            self.server.injected[fault] += 1
            self.close_connection = True
        if fault in ("500", "503"):
            self.send_error(int(fault))
        elif fault == "silence":
            with suppress(OSError):
                self.rfile.read(1)
        elif fault != "no answer":
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            content = answer.read()
            upstream.close()
            if fault != "answer lost":
                self.relay(answer, content, half=fault == "half a body")

    def relay(self, answer, content, half):
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if half else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_arguments):
        pass


@contextmanager
def proxied(minio):
    with Proxy(minio.port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
