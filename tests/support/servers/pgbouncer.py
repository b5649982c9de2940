"""PgBouncer in transaction mode, in front of the test PostgreSQL."""

import os
from pathlib import Path

from tests.support import programs
from tests.support.process import HOST, Server, free_port, listening
from tests.support.servers.postgres import USER, unprivileged

_DEBIANS = Path("/usr/sbin/pgbouncer")  # off PATH, but for root


class PgBouncer(Server):
    def __init__(self, postgres):
        self._program = _DEBIANS if _DEBIANS.exists() else programs.find("pgbouncer")
        super().__init__()
        self._postgres = postgres
        self.port = free_port()

    def route(self, url):
        return url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def _launch(self):
        (self.folder / "users").write_text(f'"{USER}" "{self._postgres.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 3\n"
            # Each transaction gets another connection than the last, and finds nothing left on it.
            "server_round_robin = 1\nserver_reset_query_always = 1\n"
        )
        if account := unprivileged():
            os.chown(self.folder, account["user"], account["group"])
        self._spawn([self._program, "pgbouncer.ini"], **account)

    def _ready(self):
        return "process up" in self.output and listening(f"{HOST}:{self.port}")
