"""A TCP relay in front of the test PostgreSQL, which can lose a commit or its answer."""

import select
import socket
import socketserver
import threading
from contextlib import suppress

from tests.support.process import HOST

_PATIENCE = 60


class Relay(socketserver.ThreadingTCPServer):
    def __init__(self, port):
        super().__init__((HOST, 0), _Connection)
        self.upstream = (HOST, port)
        self.cuts = 0
        self.ending = threading.Event()
        self._plan = None

    def route(self, url):
        """`url` through the relay, unencrypted so that it can recognise a commit."""
        return url.replace(f":{self.upstream[1]}/", f":{self.server_address[1]}/") + "&sslmode=disable"

    def cut(self, how, event):
        """Cut the next commit that holds a record of `event`.

        `how` is commit_lost, answer_lost, commit_stalls or answer_stalls. What is lost closes the
        connection. What stalls leaves it open and silent.
        """
        self._plan = (how, f'"event":"{event}"'.encode())

    def take_cut(self, transaction):
        if not (self._plan and self._plan[1] in transaction):
            return None
        (how, _), self._plan = self._plan, None
        self.cuts += 1
        return how

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.ending.set()
        self.shutdown()
        self.server_close()


def _commits(sent, data):
    """A COMMIT does, and so do records that no BEGIN came before."""
    return data.endswith(b"COMMIT\x00") or (b"BEGIN" not in sent and b'"event":' in data)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        client, relay, sent = self.request, self.server, b""
        with suppress(OSError), socket.create_connection(relay.upstream, _PATIENCE) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not relay.ending.is_set():
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(65536)):
                        return
                    if source is client and _commits(sent, data):
                        if how := relay.take_cut(sent + data):
                            self._cut(how, data, server)
                            return
                        sent = b""
                    elif source is client:
                        sent += data
                    (server if source is client else client).sendall(data)

    def _cut(self, how, commit, server):
        if how.startswith("answer"):
            server.sendall(commit)
            server.recv(65536)
        if how.endswith("stalls"):
            self.server.ending.wait(_PATIENCE)
