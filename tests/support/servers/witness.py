"""The real `litewitness`, with an `ssh-agent` of its own that holds a new key."""

import hashlib
import re
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support import programs
from tests.support.process import Server, free_address, listening


class _SshAgent(Server):
    def __init__(self):
        self._binary = programs.ssh_agent()
        super().__init__()
        self.socket = self.folder / "socket"

    def add(self, key):
        pem = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        command, env = [self._binary.with_name("ssh-add"), "-q", "-"], {"SSH_AUTH_SOCK": str(self.socket)}
        subprocess.run(command, input=pem, env=env, check=True, timeout=30)

    def _launch(self):
        self._spawn([self._binary, "-D", "-a", self.socket])

    def _ready(self):
        return "Agent pid" in self.output


class LiteWitness(Server):
    def __init__(self, name):
        self._programs, self._agent = programs.litewitness(), _SshAgent()
        super().__init__()
        self.name, self.address, self._key = name, free_address(), Ed25519PrivateKey.generate()

    @property
    def line(self):
        """Its line in a witness file."""
        vkey = re.search(r'vkey="?([^"\s]+)', self.output)[1]
        return f"witness {self.name} {vkey} http://{self.address}"

    def add_log(self, vkey):
        self._control("add-log", "-origin", vkey.partition("+")[0])
        self.add_key(vkey)

    def add_key(self, vkey):
        self._control("add-key", "-origin", vkey.partition("+")[0], "-key", vkey.strip())

    def _control(self, *arguments):
        command = [self._programs / "witnessctl", *arguments]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, timeout=30)

    def _launch(self):
        self._agent.start().add(self._key)
        fingerprint = hashlib.sha256(self._key.public_key().public_bytes_raw()).hexdigest()
        flags = ["-name", f"example.com/{self.name}", "-key", fingerprint, "-listen", self.address]
        self._spawn([self._programs / "litewitness", *flags, "-ssh-agent", self._agent.socket])

    def _ready(self):
        return "listening" in self.output and listening(self.address)

    def close(self):
        super().close()
        self._agent.close()
