"""Compose is validated and its parts are held to each other; no container runs."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.collector import manual
from tests.support import programs
from tests.support.programs import CONFIGS


def resolve(path):
    command = [programs.docker_compose(), "-f", path, "config", "--format=json"]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)


def load(name):
    return yaml.safe_load((CONFIGS / name).read_text())


@pytest.fixture(scope="module")
def services():
    result = resolve(CONFIGS / "compose.yaml")
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_compose_refuses_a_misspelt_key(tmp_path):
    broken = tmp_path / "compose.yaml"
    broken.write_text((CONFIGS / "compose.yaml").read_text().replace("volumes:", "volums:"))

    result = resolve(broken)

    assert result.returncode != 0
    assert "volums" in result.stderr


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]

    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_every_config_is_mounted_from_a_file_that_exists(services):
    for service in services.values():
        mounts = {
            volume["target"]: volume["source"] for volume in service["volumes"] if volume.get("read_only")
        }
        named = {flag.split("=")[1] for flag in service.get("command") or [] if "config" in flag}

        assert named <= set(mounts)
        assert [source for source in mounts.values() if not Path(source).exists()] == []


def test_the_collector_accepts_its_configs_with_the_settings_of_compose(services):
    collector = services["collector"]
    mounts = {volume["target"]: volume["source"] for volume in collector["volumes"]}
    configs = [f"--config={mounts[flag.removeprefix('--config=')]}" for flag in collector["command"]]

    result = subprocess.run(
        [programs.collector(), "validate", *configs],
        env=collector["environment"],
        capture_output=True,
        check=False,
    )

    assert result.returncode == 0, result.stderr
    assert collector["image"].endswith(f":{load('builder.yaml')['dist']['version']}")


def test_each_part_is_addressed_where_it_listens(services):
    collector, tempo = services["collector"]["environment"], load("compose/tempo.yaml")
    tempo_otlp = tempo["distributor"]["receivers"]["otlp"]["protocols"]["grpc"]["endpoint"]
    (scrape,) = load("compose/prometheus.yaml")["scrape_configs"]
    sources = {
        source["uid"]: source
        for source in load("grafana/provisioning/datasources/maf-audit.yaml")["datasources"]
    }

    assert collector["MAF_AUDIT_VIEWER"] == services["jaeger"]["environment"]["JAEGER_OTLP"].replace(
        "0.0.0.0", "jaeger"
    )
    assert collector["MAF_AUDIT_SECOND_VIEWER"] == tempo_otlp.replace("0.0.0.0", "tempo")
    assert scrape["static_configs"] == [
        {"targets": [collector["MAF_AUDIT_METRICS"].replace("0.0.0.0", "collector")]}
    ]
    assert sources["tempo"]["url"] == f"http://tempo:{tempo['server']['http_listen_port']}"
    for panel in manual.dashboard()["panels"]:
        assert sources[panel["datasource"]["uid"]]["type"] == panel["datasource"]["type"]


def test_grafana_is_told_to_download_nothing():
    settings = load("compose.yaml")["services"]["grafana"]["environment"]

    assert settings["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"
    assert settings["GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED"] == "true"
    assert settings["GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES"] == "false"
