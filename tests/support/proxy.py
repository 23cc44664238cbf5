"""A loopback proxy that counts what a server sends, and injects delays and faults."""

import contextlib
import http.client
import re
import socket
import threading
import time
from dataclasses import dataclass

from support.web import Handler, Server


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    start: int | None = None  # of a range that was asked for
    stop: int | None = None
    sent: int = 0


class Proxy(Server):
    """`fault(seen)` may return an HTTP status, "cut", "drop", "stall" or an S3 error code."""

    def __init__(self, upstream_port):
        super().__init__(_Handler)
        self.upstream_port = upstream_port
        self.delay = 0.0  # seconds, added to each request
        self.bandwidth = None  # bytes a second, of all connections together
        self._link, self._link_free_at = threading.Lock(), 0.0
        self.fault = lambda seen: None
        self.log = []
        self.ended = threading.Event()

    def __exit__(self, *error):
        self.ended.set()
        super().__exit__(*error)

    @property
    def reads(self):
        return [seen for seen in self.log if seen.start is not None]

    @property
    def bytes_read(self):
        return sum(seen.sent for seen in self.reads)

    def wait_for_link(self, size):
        with self._link:
            now = time.monotonic()
            self._link_free_at = until = max(now, self._link_free_at) + size / self.bandwidth
        time.sleep(until - now)

    def fail_reads(self, fault, times=float("inf")):
        left, lock = times, threading.Lock()

        def decide(seen):
            nonlocal left
            with lock:
                left -= seen.start is not None
                return fault if seen.start is not None and left >= 0 else None

        self.fault = decide


class _Handler(Handler):
    def handle(self):
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(self.upstream):
            super().handle()

    def relay(self):
        seen = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", seen.headers.get("range", "")):
            seen.start, seen.stop = int(match[1]), int(match[2]) + 1
        self.server.log.append(seen)
        payload = self.rfile.read(int(seen.headers.get("content-length", 0)))
        fault = self.server.fault(seen)
        time.sleep(self.server.delay)
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")])
        if fault and fault[0].isupper():
            body = f"<Error><Code>{fault}</Code></Error>".encode()
            self.answer(400, [("Content-Length", str(len(body)))])
            return self.wfile.write(body * (self.command != "HEAD"))
        if fault == "drop":
            return self.hang_up()
        try:
            response = self.ask(payload, seen.headers)
        except OSError:  # the server has closed an idle connection
            self.upstream.close()
            response = self.ask(payload, seen.headers)
        body = response.read()
        if fault in ("cut", "stall"):
            body = body[: len(body) // 2]
        seen.sent = len(body)
        if self.server.bandwidth:
            self.server.wait_for_link(len(body))
        dropped = ("transfer-encoding", "connection")
        kept = [pair for pair in response.getheaders() if pair[0].lower() not in dropped]
        if response.getheader("Content-Length") is None:
            kept.append(("Content-Length", str(len(body))))
        self.answer(response.status, kept)
        self.wfile.write(body)
        if fault == "stall":
            self.server.ended.wait(60)
        if fault in ("cut", "stall"):
            self.hang_up()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def ask(self, payload, headers):
        self.upstream.request(self.command, self.path, payload or None, headers)
        return self.upstream.getresponse()

    def answer(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_WR)
