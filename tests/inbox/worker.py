"""One process of an inbox that is mounted under a path, serves TLS and signs people in at a provider."""

import os
import sys

import uvicorn

from maf_audit import Governance
from maf_audit.inbox import OIDC
from maf_audit.inbox.server import listen
from tests.inbox.office import Office, policy

if __name__ == "__main__":
    log, site, issuer, certificate, key = sys.argv[1:]
    with Governance(policy, log, inbox=True) as governance, listen("127.0.0.1", 0) as listener:
        app = Office(governance).mounted(OIDC(issuer, "inbox", "secret"), url=site)
        headers = [("connection", "close"), ("x-worker", str(os.getpid()))]  # so each request is balanced
        config = uvicorn.Config(
            app, log_config=None, headers=headers, ssl_certfile=certificate, ssl_keyfile=key
        )
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(config).run([listener])
