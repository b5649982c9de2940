"""What every test server shares: one child process on loopback that can stop, die and start again."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

HOST = "127.0.0.1"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_handed_out = set()
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))

allowed = True
"""False during a test that lacks the `server` mark: see marking.py."""


def check_allowed():
    if not allowed:
        pytest.fail("`make test` must run without this program: add @pytest.mark.server to the test")


def free_port():
    """A port that is free now, and that no stopped server of this test run means to come back to."""
    for _ in range(1000):
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        # Each pytest-xdist worker keeps to its share of the ports. Linux assigns only odd ones.
        if port not in _handed_out and port // 2 % _WORKERS == _WORKER:
            _handed_out.add(port)
            return port
    raise RuntimeError("no free port")


def free_address():
    return f"{HOST}:{free_port()}"


def listening(address):
    host, port = address.rsplit(":", 1)
    try:
        socket.create_connection((host, int(port)), timeout=1).close()
    except OSError:
        return False
    return True


def get(url):
    with _direct.open(url, timeout=10) as response:
        return response.read()


def wait_for(condition, what="the condition", seconds=30):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if value := condition():
            return value
        time.sleep(0.05)
    raise TimeoutError(f"waited {seconds} s for {what}")


class Server:
    """Ports and data outlive `stop()` and `kill()`, so `start()` brings the same server back."""

    def __init__(self):
        check_allowed()
        self.folder = Path(tempfile.mkdtemp(prefix=f"maf-audit-{type(self).__name__.lower()}-"))
        self.process = None

    def _launch(self):
        """Start the process with `_spawn`."""
        raise NotImplementedError

    def _ready(self):
        raise NotImplementedError

    def _spawn(self, command, env=None, **options):
        # A bare environment: no proxy, cloud profile or OTEL_* setting of the caller redirects a test server.
        bare = {"PATH": os.environ["PATH"], "HOME": str(self.folder)}
        with (self.folder / "output.log").open("wb") as output:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env=bare | {name: str(value) for name, value in (env or {}).items()},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **options,
            )

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def output(self):
        """What the server has printed since it last started."""
        return (self.folder / "output.log").read_text(errors="replace")

    def start(self):
        """Start, unless running, and return once the server answers."""
        if self.running:
            return self
        self._launch()
        try:
            wait_for(lambda: not self.running or self._ready(), seconds=60)
        except TimeoutError:
            self.kill()
        if not self.running:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.output[-4000:]}")
        return self

    def _ask_to_stop(self):
        self.process.terminate()

    def stop(self):
        if self.running:
            self._ask_to_stop()
            try:
                self.process.wait(20)
            except subprocess.TimeoutExpired:
                self.kill()

    def kill(self):
        if self.running:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """End the server and delete its data."""
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()
