"""A web server on loopback that serves a folder, with delay and faults on request."""

import gzip
import hashlib
import re
import socket
import struct
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.delay = Path(folder), delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lists = self.honours_ranges = self.stamps = True
        self.absent_status = 404
        self.suffix_status = 206  # Azure answers a request for the last bytes with 200 or 400
        self.gzipped = ()  # the ends of the paths that are kept with a Content-Encoding
        self.hashes = False  # whether an ETag is the content's MD5
        self.targets = []  # each request's path and query, as it was sent
        self.faults = {}  # by the end of a path: what to do to its next requests, in turn
        self.meeting = None  # a barrier at which requests for chunks wait for each other
        self.requests = []  # (path, Range)
        self.credentials = set()  # each query and Authorization seen
        self.connections = set()  # those that are open
        self.stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self)

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        server.targets.append(self.path)
        path = unquote(path.removeprefix("http://")).lstrip("/")
        server.requests.append((path, self.headers["Range"]))
        server.credentials.add((query, self.headers["Authorization"]))
        time.sleep(server.delay)
        if server.meeting and path[-1:].isdigit():
            server.meeting.wait(10)
        planned = [faults for end, faults in server.faults.items() if path.endswith(end) and faults]
        fault = planned[0].pop(0) if planned else None
        if isinstance(fault, int):
            self.answer(fault, b"<p>no</p>", {"Retry-After": "0"})
        elif isinstance(fault, tuple):  # a status, and an object store's code
            self.answer(fault[0], f"<Error><Code>{fault[1]}</Code></Error>".encode())
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
        elif fault == "stall":
            server.stopped.wait(10)
        elif fault == "trickle":
            self.send_response(200)
            self.end_headers()
            while not server.stopped.wait(0.01):
                self.wfile.write(b" ")
        elif isinstance(fault, bytes):
            self.answer(200, fault)
        else:
            self.serve(server.folder / path, fault)

    def serve(self, file, fault):
        if file.is_dir() and self.server.lists:
            names = ["../", *(quote(child.name) + "/" * child.is_dir() for child in file.iterdir())]
            return self.answer(200, "".join(f'<a href="{name}">x</a>' for name in names).encode())
        if not file.is_file():
            return self.answer(self.server.absent_status)
        about = file.stat()
        headers = {"ETag": f'"{about.st_mtime_ns}"'} if self.server.stamps else {}
        content, size = None, about.st_size
        if self.server.hashes:
            headers["ETag"] = f'"{hashlib.md5(file.read_bytes()).hexdigest()}"'
        if file.name.endswith(self.server.gzipped):
            content, headers["Content-Encoding"] = gzip.compress(file.read_bytes(), mtime=0), "gzip"
            size = len(content)
        status, start, end = 200, 0, size
        match = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        if match and not match[1] and self.server.suffix_status != 206:
            if self.server.suffix_status != 200:
                return self.answer(self.server.suffix_status)
            match = None
        if match and self.server.honours_ranges:
            start = int(match[1]) if match[1] else max(0, end - int(match[2]))
            end = min(end, int(match[2]) + 1) if match[1] and match[2] else end
            if start >= end:
                return self.answer(416)
            if fault == "other range":
                start, end = start + 1, end + 1
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        if content is not None:
            return self.answer(status, content[start:end], headers)
        with open(file, "rb") as opened:
            opened.seek(start)
            return self.answer(status, opened.read(end - start), headers, fault == "short")

    def answer(self, status, body=b"", headers=(), cut_short=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut_short else body)
        self.close_connection = cut_short


if __name__ == "__main__":  # benchmarks keep it out of their own process: FOLDER DELAY
    with Server(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
