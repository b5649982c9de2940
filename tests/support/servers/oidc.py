"""A real OpenID provider. Its sign-in page takes any user's name, and asks for no password."""

import json

from tests.support import programs
from tests.support.process import HOST, Server, free_port, listening


class OpenIDProvider(Server):
    def __init__(self, *users):
        """Each of `users` is the claims of one account."""
        self._program = programs.oidc_provider()
        super().__init__()
        self._users, self._port = users, free_port()
        self.issuer = f"http://{HOST}:{self._port}"

    def _launch(self):
        users = (f"--user-claims={json.dumps(claims)}" for claims in self._users)
        self._spawn([self._program, f"--host={HOST}", f"--port={self._port}", "--require-nonce=true", *users])

    def _ready(self):
        return self.issuer in self.output and listening(f"{HOST}:{self._port}")
