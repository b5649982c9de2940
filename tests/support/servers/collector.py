"""The real Collector, run on the files of collector-config/."""

from pathlib import Path

from tests.support import programs
from tests.support.process import Server, free_address, get


class Collector(Server):
    """`config` is a name in collector-config/ or a path, or a list of them to merge in order.

    `env` overrides any setting, and each of `settings` is passed to `--set`. Unless `viewer` is
    given, the viewer's address is one where nothing listens.
    """

    def __init__(self, config="collector.yaml", sink=None, env=None, *, viewer=None, settings=()):
        binary = programs.collector()
        super().__init__()
        self.env = {
            "MAF_AUDIT_OTLP_GRPC": free_address(),
            "MAF_AUDIT_OTLP_HTTP": free_address(),
            "MAF_AUDIT_METRICS": free_address(),
            "MAF_AUDIT_VIEWER": viewer or free_address(),
            "MAF_AUDIT_SINK": Path(sink).resolve() if sink else self.folder / "sink",
            "AWS_EC2_METADATA_DISABLED": "true",
        } | (env or {})
        self.grpc = self.env["MAF_AUDIT_OTLP_GRPC"]
        self.http = self.env["MAF_AUDIT_OTLP_HTTP"]
        self.metrics = self.env["MAF_AUDIT_METRICS"]
        self.sink = Path(self.env["MAF_AUDIT_SINK"])
        configs = [config] if isinstance(config, str | Path) else config
        self._command = [
            binary,
            *(f"--config={programs.CONFIGS / name}" for name in configs),
            *(f"--set={setting}" for setting in settings),
        ]

    def scrape(self):
        """What Prometheus would read now."""
        return get(f"http://{self.metrics}/metrics").decode()

    def _launch(self):
        self._spawn(self._command, self.env)

    def _ready(self):
        return "Everything is ready" in self.output  # an open port could be another server's
