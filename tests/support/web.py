"""A plain web server on loopback. Reads from GCS and Azure are plain HTTP too."""

import email.utils
import hashlib
import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Serves on a free port of loopback, for the length of a `with` block."""

    request_queue_size = 512

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients that hang up are part of the tests."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass


class Web(Server):
    """Serves `files`, a dict from paths to bytes, or to where they have moved."""

    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.port}"
        self.files = {}
        self.log = []  # the target and headers of each request
        self.etag = '"{}"'  # or None
        self.modified = 1_700_000_000
        self.ranges = True
        self.missing = 404

    def use_tls(self, certificate, key):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http", "https")


class _Handler(Handler):
    def do_GET(self):
        web = self.server
        web.log.append((self.path, self.headers))
        body = web.files.get(unquote(urlsplit(self.path).path))
        if body is None:
            return self.answer(web.missing, {})
        if isinstance(body, str):
            return self.answer(302, {"Location": body})
        headers = {"Last-Modified": email.utils.formatdate(web.modified, usegmt=True)}
        if web.etag:
            headers["ETag"] = web.etag.format(hashlib.sha1(body).hexdigest())
        condition = self.headers["If-Match"]
        if condition and (condition != headers.get("ETag") or condition.startswith("W/")):
            return self.answer(412, {})
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not match or not web.ranges:
            return self.answer(200, headers, body)
        start, stop = int(match[1]), min(int(match[2]) + 1, len(body))
        if start >= stop:
            return self.answer(416, {})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
        self.answer(206, headers, body[start:stop])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
