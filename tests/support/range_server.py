"""An HTTP server on the loopback address that serves a folder, and can be slow, fail, and cut replies short.

As a program it takes a folder and a delay in seconds, and prints its URL. `/_totals` gives its counts.
"""

import json
import re
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


def etag_of(path):
    stat = path.stat()
    return f"{stat.st_mtime_ns:x}-{stat.st_size:x}"


class RangeServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, folder, delay=0.0, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.delay = delay
        self.fault = lambda number: None  # for the n-th request: a status, "short", "reset", "less" or None
        self.before_reply = lambda path: None  # may hold the reply back
        self.serves_ranges = True
        self.lists = True
        self.gives_versions = True
        self.password = None  # then it must be in the query or a header
        self.lock = threading.Lock()
        self.reset_counts()

    def reset_counts(self):
        self.requests = 0
        self.bytes_sent = 0
        self.headers_seen = []

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients hang up on replies that they refuse
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        if self.path == "/_totals":
            self._reply(200, json.dumps({"requests": server.requests, "bytes": server.bytes_sent}).encode())
            return
        with server.lock:
            server.requests += 1
            fault = server.fault(server.requests)
            server.headers_seen += self.headers.values()
        time.sleep(server.delay)
        server.before_reply(self.path)
        self._answer(fault)

    do_HEAD = do_GET

    def _answer(self, fault):
        server = self.server
        place = urlsplit(self.path).path
        path = server.folder / unquote(place).lstrip("/")
        if fault == "reset":
            self.connection.shutdown(socket.SHUT_RDWR)
            self.close_connection = True
        elif isinstance(fault, int):
            self._reply(fault)
        elif server.password and server.password not in f"{self.path} {self.headers}":
            self._reply(403)
        elif path.is_file():
            self._send_file(path, fault)
        elif not (path.is_dir() and server.lists):
            self._reply(404)
        elif not place.endswith("/"):
            self._reply(301, headers={"Location": self.path.replace(place, f"{place}/", 1)})
        else:
            names = [quote(child.name) + ("/" if child.is_dir() else "") for child in path.iterdir()]
            page = "".join(f'<a href="{name}">{name}</a>' for name in ["../", "?C=N", *names])
            self._reply(200, page.encode(), {"Content-Type": "text/html"})

    def _send_file(self, path, fault, **headers):
        stat = path.stat()
        if self.server.gives_versions:
            headers["ETag"] = f'"{etag_of(path)}"'
            headers["Last-Modified"] = self.date_time_string(stat.st_mtime)
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "") if self.server.serves_ranges else None
        start, stop = 0, stat.st_size
        if asked and asked[1]:
            start, stop = int(asked[1]), min(stop, int(asked[2] or stop) + 1)
        elif asked:
            start = max(0, stop - int(asked[2]))
        if asked and start >= stop:
            self._reply(416, headers=headers)
            return
        if fault == "less":
            stop = max(start + 1, (start + stop) // 2)
        if asked:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        self._send_head(206 if asked else 200, stop - start, headers)
        if fault == "short":
            stop = (start + stop) // 2
            self.close_connection = True
        if self.command == "GET" and stop > start:
            with self.server.lock:
                self.server.bytes_sent += stop - start
            with path.open("rb") as stream:
                self.connection.sendfile(stream, start, stop - start)

    def _send_head(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()

    def _reply(self, status, body=b"", headers=None):
        self._send_head(status, len(body), headers or {})
        if self.command == "GET":
            self.wfile.write(body)


if __name__ == "__main__":
    server = RangeServer(sys.argv[1], float(sys.argv[2]))
    print(server.url, flush=True)
    server.serve_forever()
