"""The manual's recipe for Azure, on a PostgreSQL that speaks TLS."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from maf_audit import AuditError, AuditLog
from tests.support.certificate import self_signed
from tests.support.cli import maf_audit
from tests.support.process import HOST
from tests.support.servers import Postgres
from tests.support.servers.postgres import unprivileged

PAGE = (Path(__file__).parents[2] / "docs/reference/operations.md").read_text(encoding="utf-8")


def test_the_manuals_url_and_certificates_verify_the_server(isolated, monkeypatch):
    [query] = re.findall(r'azure\.com/audit(\?[^"]*)', PAGE)
    [export] = re.findall(r"^export PGSSLROOTCERT=.*", PAGE, re.MULTILINE)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    roots = subprocess.check_output(["bash", "-c", f'{export}; cat "$PGSSLROOTCERT"'])
    assert b"DigiCert Global Root G2" in roots and b"Microsoft RSA Root Certificate Authority 2017" in roots
    (bundle := isolated / "roots.pem").write_bytes(roots)
    monkeypatch.setenv("PGSSLROOTCERT", str(bundle))

    certificate, key = (Path(name).read_bytes() for name in self_signed(isolated))
    server = Postgres("--ssl=on", "--ssl_cert_file=../server.pem", "--ssl_key_file=../server.pem")
    (pem := server.folder / "server.pem").write_bytes(certificate + key)
    pem.chmod(0o600)
    os.chown(pem, unprivileged().get("user", -1), -1)
    with server:
        url = f"postgresql://audit@{HOST}:{server.port}/postgres{query}"
        with pytest.raises(AuditError, match="certificate verify failed"):
            AuditLog(url, password=lambda: server.password, timeout=1)

        bundle.write_bytes(roots + certificate)  # as if one of those roots had signed it
        with AuditLog(url, password=lambda: server.password) as log:
            log.log("over.tls")
        assert "over.tls" in maf_audit("export", "--log", server.url("postgres") + query).out
