"""A TCP relay in front of the test PostgreSQL, which can lose a commit or its answer."""

import re
import select
import socket
import socketserver
import threading
from contextlib import suppress

from tests.support.process import HOST

_PREPARES_COMMIT = re.compile(rb"P....(\w+\x00)COMMIT\x00", re.DOTALL)
_PATIENCE = 60

CUTS = ("commit_lost", "answer_lost", "commit_stalls", "answer_stalls")
"""What is lost closes the connection. What stalls leaves it open and silent."""


class Relay(socketserver.ThreadingTCPServer):
    def __init__(self, port):
        super().__init__((HOST, 0), _Connection)
        self.upstream = (HOST, port)
        self.cuts = 0
        self.ending = threading.Event()
        self._plan = []
        self._lock = threading.Lock()

    def route(self, url):
        """`url` through the relay, unencrypted so that it can recognise a commit."""
        return url.replace(f":{self.upstream[1]}/", f":{self.server_address[1]}/") + "&sslmode=disable"

    def cut(self, how, after=0):
        """Let `after` commits pass, and cut the next."""
        with self._lock:
            self._plan = [None] * after + [how]

    def next_cut(self):
        with self._lock:
            how = self._plan.pop(0) if self._plan else None
            self.cuts += bool(how)
        return how

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        client, relay, commit = self.request, self.server, b"COMMIT\x00"
        with suppress(OSError), socket.create_connection(relay.upstream, _PATIENCE) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not relay.ending.is_set():
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    if source is client and (prepared := _PREPARES_COMMIT.match(data)):
                        commit = prepared[1]  # from now on the driver sends this name
                    elif source is client and commit in data and (how := relay.next_cut()):
                        self._cut(how, data, server)
                        return
                    (server if source is client else client).sendall(data)

    def _cut(self, how, commit, server):
        if how.startswith("answer"):
            server.sendall(commit)
            server.recv(65536)
        if how.endswith("stalls"):
            self.server.ending.wait(_PATIENCE)
