"""Servers on the loopback interface that count what they send, and misbehave on request."""

import hashlib
import hmac
import http.client
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append((self.path, self.headers))
            fault = server.fault(len(server.requests), self)
        if fault == "stall":
            time.sleep(3)
        if fault in ("stall", "hang up"):
            self.close_connection = True
            return
        status, headers, body = fault if isinstance(fault, tuple) else server.answer(self)
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "drop":
            body = body[: len(body) // 2]
            self.close_connection = True
        with server.lock:
            server.sent += len(body)
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """`fault` takes a request's number and handler, and may give a misdeed or another answer."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.requests = []
        self.sent = 0
        self.fault = lambda number, request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on what they do not need."""


class FileServer(Server):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.has_ranges = True
        self.edition = 0

    def answer(self, request):
        path = self.folder / unquote(urlsplit(request.path).path).lstrip("/")
        if not path.is_file():
            return 404, {}, b""
        headers = {"ETag": f'"{path.stat().st_mtime_ns}-{self.edition}"'}
        if not self.has_ranges:
            return 200, headers, path.read_bytes()
        first, last = map(int, re.findall(r"\d+", request.headers["Range"]))
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        if not body:
            return 416, {}, b""
        extent = f"bytes {first}-{first + len(body) - 1}/{path.stat().st_size}"
        return 206, headers | {"Content-Range": extent}, body


class SigningServer(FileServer):
    """Checks Signature Version 4 as Amazon's S3 does, which wants every x-amz header signed."""

    def __init__(self, folder, secret):
        super().__init__(folder)
        self.secret = secret

    def answer(self, request):
        headers = request.headers
        fields = dict(re.findall(r"(\w+)=([^, ]+)", headers["Authorization"]))
        names = fields["SignedHeaders"].split(";")
        needed = {name.lower() for name in headers if name.lower().startswith("x-amz-")}
        if not needed | {"host"} <= set(names):
            return 403, {}, b"<Code>AccessDenied</Code>"
        url = urlsplit(request.path)
        lines = ["GET", url.path, url.query, *(f"{name}:{headers[name]}" for name in sorted(names))]
        lines += ["", fields["SignedHeaders"], hashlib.sha256(b"").hexdigest()]
        scope = fields["Credential"].split("/", 1)[1]
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        text = "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, digest])
        code = f"AWS4{self.secret}".encode()
        for part in [*scope.split("/"), text]:
            code = hmac.digest(code, part.encode(), "sha256")
        if code.hex() != fields["Signature"]:
            return 403, {}, b"<Code>SignatureDoesNotMatch</Code>"
        return super().answer(request)


class Relay(Server):
    """Passes requests on as they are, so that their signatures hold."""

    def __init__(self, port):
        super().__init__()
        self.port = port

    def answer(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET", request.path, headers=dict(request.headers))
        reply = connection.getresponse()
        names = ("etag", "content-range")
        headers = {name: value for name, value in reply.getheaders() if name.lower() in names}
        body = reply.read()
        connection.close()
        return reply.status, headers, body
