"""A real S3-compatible server, SeaweedFS, with one bucket and static keys."""

import secrets
import subprocess
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support import programs
from tests.support.process import HOST, Server, free_port, listening

PARTS = ("master", "volume", "filer", "s3")


class S3(Server):
    """After a restart it serves reads at once, but holds writes for about 20 seconds."""

    bucket = "audit"

    def __init__(self):
        self._weed = programs.seaweedfs()
        super().__init__()
        self._ports = {f"{part}.{port}": free_port() for part in PARTS for port in ("port", "port.grpc")}
        self._address = f"{HOST}:{self._ports['s3.port']}"
        self.endpoint = f"http://{self._address}"
        # For the AWS SDKs and obstore. Without static keys they would ask the cloud's metadata address.
        self.env = {
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._has_bucket = False

    def collector_env(self, prefix):
        """The settings that point s3.yaml at `prefix` in the bucket."""
        return self.env | {
            "MAF_AUDIT_S3_BUCKET": self.bucket,
            "MAF_AUDIT_S3_PREFIX": prefix,
            "MAF_AUDIT_S3_ENDPOINT": self.endpoint,
            "MAF_AUDIT_S3_PATH_STYLE": "true",
        }

    def store(self, prefix=None):
        """An obstore client for the bucket."""
        return S3Store(
            self.bucket,
            prefix=prefix,
            endpoint=self.endpoint,
            region=self.env["AWS_REGION"],
            access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True, "timeout": timedelta(seconds=60)},
            retry_config={"max_retries": 0},
        )

    def objects(self, prefix=None):
        """The content of each object under `prefix`, by key."""
        store = self.store(prefix)
        return {item["path"]: bytes(store.get(item["path"]).bytes()) for item in store.list().collect()}

    def close(self):
        super().close()
        for part in PARTS:  # no flag moves these sockets
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(
                missing_ok=True
            )

    def _launch(self):
        flags = {
            "dir": self.folder,
            "ip": HOST,
            "ip.bind": HOST,
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 50,
            "volume.preStopSeconds": 0,
        } | self._ports
        self._spawn([self._weed, "server", "-s3", *(f"-{k}={v}" for k, v in flags.items())], self.env)

    def _create_bucket(self):
        master = f"{HOST}:{self._ports['master.port']}.{self._ports['master.port.grpc']}"
        subprocess.run(
            [self._weed, "shell", f"-master={master}"],
            input=f"s3.bucket.create -name {self.bucket}\n",
            env={"HOME": str(self.folder)},
            text=True,
            capture_output=True,
            check=True,
            timeout=60,
        )

    def _ready(self):
        if not listening(self._address):
            return False
        if not self._has_bucket:
            self._create_bucket()
            self._has_bucket = True
        try:
            self.store().list_with_delimiter()
        except BaseError:
            return False
        return True
