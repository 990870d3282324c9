"""A web server on loopback, and a network in which it is the only thing that can be reached."""

import contextlib
import http.server
import socket
import threading
import time
from urllib.parse import unquote

from batchgen.frontend.images import fetching
from pictures import RED, pdf, png

PUBLIC = "93.184.216.34"  # Connections to it go to the server instead.


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        path, _, query = self.path.partition("?")
        body = pdf(RED, RED) if path == "/two.pdf" else png(RED)
        if path == "/trickle":
            with contextlib.suppress(OSError):
                for byte in b"HTTP/1.0 200 OK\r\nX: " + b"a" * 500:
                    self.wfile.write(bytes([byte]))
                    time.sleep(0.01)
            return
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.send_response(302 if path in ("/to", "/loop") else status)
        self.send_header("Location", unquote(query) or "/loop")
        if path != "/unsized":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:20] if path == "/cut" else body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(monkeypatch):
    """`names` is the resolver's table, and `statuses` are those of the next answers."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen, server.statuses, server.dialled = [], [], []
    server.names = {"public.test": [PUBLIC], "inner.test": ["127.0.0.1"]}

    def resolve(host, port, **options):
        addresses = server.names.get(host, [host] if host[0].isdigit() else [])
        if not addresses:
            raise socket.gaierror(-2, "Name or service not known")
        return [(0, 0, 0, "", (address, port)) for address in addresses]

    def connect(address, timeout):
        server.dialled.append(address[0])
        sock = socket.socket()
        sock.connect(server.server_address)
        return sock

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(socket, "create_connection", connect)
    monkeypatch.setattr(fetching, "RETRY_PAUSES", (0, 0))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()
