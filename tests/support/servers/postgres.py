"""A throwaway PostgreSQL server with password authentication."""

import os
import secrets
import signal
import subprocess
from contextlib import suppress

from tests.support import programs
from tests.support.process import HOST, Server, free_port, wait_for

USER = "audit"


def unprivileged():
    """Popen options that drop root, which PostgreSQL refuses to run as."""
    import pwd  # here, so that the tests that need no server start on Windows

    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _ps(*columns):
    command = ["ps", "-A", *(f"-o{column}=" for column in columns)]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return [line.split() for line in listing.splitlines()]


class Postgres(Server):
    def __init__(self, *settings):
        self._settings = settings
        self._bin = programs.postgres_bindir()
        super().__init__()
        self.port = free_port()
        self.password = secrets.token_hex(12)
        self._data = self.folder / "data"
        self._account = unprivileged()

    def url(self, database):
        return f"postgresql://{USER}:{self.password}@{HOST}:{self.port}/{database}"

    def new_database(self):
        """Create an empty database and return its URL. Its user is a superuser."""
        name = f"test_{secrets.token_hex(6)}"
        command = [self._bin / "createdb", "--maintenance-db", self.url("postgres"), name]
        subprocess.run(command, check=True, timeout=60)
        return self.url(name)

    def freeze(self):
        """Hang the server: connections stay open and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)  # first, so that it forks no child behind our back
        self._signal(self._children(), signal.SIGSTOP)

    def thaw(self):
        self._signal([*self._children(), self.process.pid], signal.SIGCONT)

    def kill(self):
        """Crash the server. Its backends go too, or they would keep the next start from the data."""
        if not self.running:
            return
        self.freeze()
        children = self._children()
        self._signal(children, signal.SIGKILL)
        super().kill()
        wait_for(
            lambda: not any(int(pid) in children and state[0] != "Z" for pid, state in _ps("pid", "stat")),
            "PostgreSQL's backends to end",
        )

    def close(self):
        if self.running:  # SIGKILL would leave shared memory behind, and a clean stop flush every database
            self.thaw()
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait(60)
        super().close()

    def _children(self):
        # Each backend starts a session of its own, so no process group holds them all.
        return [int(pid) for pid, parent in _ps("pid", "ppid") if int(parent) == self.process.pid]

    @staticmethod
    def _signal(pids, number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def _ask_to_stop(self):
        self.thaw()
        self.process.send_signal(signal.SIGINT)  # SIGTERM would wait for the clients to leave

    def _initialise(self):
        password = self.folder / "password"
        password.write_text(self.password)
        if self._account:
            for path in (self.folder, password):
                os.chown(path, self._account["user"], self._account["group"])
        options = ["--auth=scram-sha-256", f"--pwfile={password}", "--encoding=UTF8", "--locale=C"]
        try:
            self._spawn([self._bin / "initdb", "-D", self._data, "-U", USER, "-N", *options], **self._account)
        except PermissionError:
            programs.unavailable(f"PostgreSQL won't run as root, and no other user may run {self._bin}")
        if self.process.wait(120):
            raise RuntimeError(f"initdb failed:\n{self.output}")

    def _launch(self):
        if not self._data.exists():
            self._initialise()
        settings = [f"--listen_addresses={HOST}", f"--port={self.port}", "--unix_socket_directories="]
        self._spawn([self._bin / "postgres", "-D", self._data, *settings, *self._settings], **self._account)

    def _ready(self):
        command = [self._bin / "pg_isready", "-q", "-d", self.url("postgres")]
        return subprocess.run(command, check=False).returncode == 0


class Standby(Postgres):
    """A streaming replica that tells its primary what its readers need."""

    def __init__(self, primary, *settings):
        super().__init__("--hot_standby_feedback=on", "--wal_receiver_status_interval=1", *settings)
        self._primary, self.password = primary, primary.password

    def _initialise(self):
        if self._account:
            os.chown(self.folder, self._account["user"], self._account["group"])
        options = [
            "--write-recovery-conf",
            "--no-sync",
            "--checkpoint=fast",
            "-d",
            self._primary.url("postgres"),
        ]
        self._spawn([self._bin / "pg_basebackup", "-D", self._data, *options], **self._account)
        if self.process.wait(120):
            raise RuntimeError(f"pg_basebackup failed:\n{self.output}")
