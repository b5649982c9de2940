"""The real Prometheus, set up as in compose.yaml, but scraping a test Collector twice a second."""

import json
from urllib.parse import urlencode

import yaml

from tests.support import programs
from tests.support.process import Server, free_address, get


class Prometheus(Server):
    def __init__(self, target):
        self._binary = programs.prometheus()
        super().__init__()
        self.address = free_address()
        config = yaml.safe_load((programs.CONFIGS / "compose" / "prometheus.yaml").read_text())
        config["global"]["scrape_interval"] = "500ms"
        config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
        (self.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))

    def query(self, promql):
        """The series of an instant query, as (labels, value) pairs."""
        answer = json.loads(get(f"http://{self.address}/api/v1/query?{urlencode({'query': promql})}"))
        return [(series["metric"], float(series["value"][1])) for series in answer["data"]["result"]]

    def _launch(self):
        compose = yaml.safe_load((programs.CONFIGS / "compose.yaml").read_text())
        features = [
            flag for flag in compose["services"]["prometheus"]["command"] if "--enable-feature" in flag
        ]
        flags = ["--config.file=prometheus.yaml", f"--web.listen-address={self.address}"]
        self._spawn([self._binary, *flags, *features])

    def _ready(self):
        return "Server is ready" in self.output
