"""HTTP servers on loopback that note every request, and drop, delay or truncate the replies that they are told to."""

import http.client
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from .tools import LOOPBACK

FAULTS = ("drop", "lose", "truncate", "delay", "busy")
"""A dropped request is never served; a lost one is, but its reply does not arrive."""


@dataclass
class Request:
    method: str
    target: str
    headers: object
    size: int
    sent: int = 0
    """The bytes of the reply's body."""

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


class Server(ThreadingHTTPServer):
    """A subclass gives `answer(request, body) -> (status, headers, body)`. Set `fault` to choose a request's fate."""

    request_queue_size = 64

    def __init__(self):
        super().__init__((LOOPBACK, 0), _Handler)
        self.endpoint = f"http://{LOOPBACK}:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests, self.fault = [], lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class Proxy(Server):
    def __init__(self, port):
        super().__init__()
        self.port = port

    def answer(self, request, body):
        connection = http.client.HTTPConnection(LOOPBACK, self.port)
        try:
            connection.request(request.method, request.target, body, dict(request.headers))
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()
        finally:
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, len(body))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        self.close_connection = fault in ("drop", "lose", "truncate")
        if fault == "drop":
            return
        if fault == "delay":
            time.sleep(0.1)
        reply = (503, {}, b"") if fault == "busy" else fault if isinstance(fault, tuple) else None
        status, headers, body = reply or self.server.answer(request, body)
        if fault == "lose":
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault == "truncate" else body
        request.sent = len(body)
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def handle(self):
        try:
            super().handle()
        except ConnectionError:  # The client gave up, or was killed.
            self.close_connection = True
