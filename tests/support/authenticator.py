"""A passkey in software, which answers as a browser does. tests/inbox also has Chromium's own."""

import hashlib
import json
import os
from urllib.parse import urlsplit

import cbor2
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from maf_audit.evidence.assertion import base64url

_PRESENT, _VERIFIED, _HAS_KEY = 0x01, 0x04, 0x40


class Authenticator:
    def __init__(self, site="http://localhost"):
        self.site, self.id = site, os.urandom(16)
        self.client_says = {}
        self._key = ec.generate_private_key(ec.SECP256R1())

    def create(self, challenge, *, verified=True):
        point = self._key.public_key().public_numbers()
        key = cbor2.dumps({1: 2, 3: -7, -1: 1, -2: point.x.to_bytes(32), -3: point.y.to_bytes(32)})
        data = self._data(verified, _HAS_KEY) + bytes(16) + len(self.id).to_bytes(2) + self.id + key
        attestation = cbor2.dumps({"fmt": "none", "attStmt": {}, "authData": data})
        return self._answer(clientDataJSON=self._client("create", challenge), attestationObject=attestation)

    def get(self, challenge, *, verified=True):
        data, client = self._data(verified), self._client("get", challenge)
        signature = self._key.sign(data + hashlib.sha256(client).digest(), ec.ECDSA(hashes.SHA256()))
        return self._answer(clientDataJSON=client, authenticatorData=data, signature=signature)

    def _data(self, verified, flags=0):
        party = hashlib.sha256(urlsplit(self.site).hostname.encode()).digest()
        return party + bytes([_PRESENT | _VERIFIED * verified | flags]) + bytes(4)

    def _client(self, kind, challenge):
        fields = {"type": f"webauthn.{kind}", "challenge": base64url(challenge), "origin": self.site}
        return json.dumps(fields | self.client_says).encode()

    def _answer(self, **parts):
        name, response = base64url(self.id), {field: base64url(value) for field, value in parts.items()}
        return json.dumps({"id": name, "rawId": name, "type": "public-key", "response": response})
