"""Microsoft's emulator of Azure Blob Storage, with one container and a static key."""

import base64
import hmac
import secrets
import urllib.request
from urllib.parse import urlencode

from tests.support import programs
from tests.support.process import HOST, Server, free_port, get

ACCOUNT = "auditors"


class Azurite(Server):
    """It saves its index every few seconds and as it stops, so a kill loses what it has acknowledged."""

    bucket = "audit"

    def __init__(self):
        self._command = [programs.node(), programs.azurite()]
        super().__init__()
        self._port, self._key = free_port(), secrets.token_bytes(32)
        self.endpoint = f"http://{HOST}:{self._port}/{ACCOUNT}"
        # Without a static key, obstore would ask the cloud's metadata address.
        self.env = {
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": base64.b64encode(self._key).decode(),
            "AZURE_STORAGE_ENDPOINT": self.endpoint,
        }
        self._has_container = False

    def signature(self):
        """A shared access signature for the whole account."""
        fields = {"sp": "rwlc", "ss": "b", "srt": "sco", "se": "2100-01-01T00:00:00Z", "sv": "2019-12-12"}
        signed = "{}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(ACCOUNT, **fields)
        return urlencode(
            fields | {"sig": base64.b64encode(hmac.digest(self._key, signed.encode(), "sha256"))}
        )

    def _launch(self):
        flags = ["--blobHost", HOST, "--blobPort", self._port, "--location", self.folder]
        flags += ["--silent", "--disableTelemetry", "--skipApiVersionCheck"]
        accounts = f"{ACCOUNT}:{self.env['AZURE_STORAGE_ACCOUNT_KEY']}"
        self._spawn([*self._command, *flags], {"AZURITE_ACCOUNTS": accounts})

    def _ready(self):
        if "successfully listens" not in self.output:
            return False
        if not self._has_container:
            url = f"{self.endpoint}/{self.bucket}?restype=container&{self.signature()}"
            get(urllib.request.Request(url, method="PUT"))
            self._has_container = True
        return True
