"""Find the programs that tests need: on PATH, else built or installed into a cache outside the checkout.

`python -m tests.support.programs [NAME ...]` prepares them ahead of a test run.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.support import jaeger_assets
from tests.support.process import check_allowed

CONFIGS = Path(__file__).resolve().parents[2] / "collector-config"
JAEGER = "github.com/jaegertracing/jaeger/cmd/jaeger"
JAEGER_VERSION = "v1.75.0"  # the module version of Jaeger 2.12
TORCHWOOD_VERSION = "v0.6.1"
BUILD_SECONDS = 3600


def unavailable(reason):
    """Skip the running test, or fail it in CI, where a skip would hide that nothing was checked."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def cache():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "maf-audit"


@contextmanager
def _locked(name):
    import fcntl  # here, so that the tests that need no program start on Windows

    cache().mkdir(parents=True, exist_ok=True)
    with (cache() / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(name, fill):
    """Return the cache folder `name`, which `fill(folder)` fills once, also among concurrent test runs."""
    check_allowed()
    folder = cache() / name
    done = folder / ".complete"
    with _locked(name):
        if not done.exists():
            print(f"Preparing {folder}", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            done.touch()
    return folder


def install(*command, cwd=None, env=None):
    """Run one step of a build or an install; if it fails, the program is unavailable."""
    check_allowed()
    command = [str(part) for part in command]
    try:
        subprocess.run(
            command,
            cwd=cwd,
            env=os.environ | (env or {}),
            check=True,
            capture_output=True,
            text=True,
            timeout=BUILD_SECONDS,
        )
    except (OSError, subprocess.SubprocessError) as error:
        unavailable(f"{' '.join(command)} failed: {str(getattr(error, 'stderr', None) or error)[-2000:]}")


def conda_forge(package):
    """Install a conda-forge package into the cache, and return its `bin` folder."""

    def fill(folder):
        installer = _on_path("micromamba") or _on_path("mamba") or _on_path("conda")
        if not installer:
            unavailable(f"{package} is not on PATH, and there is no micromamba, mamba or conda to install it")
        with _locked("conda"):
            channel = ["--override-channels", "-c", "conda-forge"]
            install(installer, "create", "-y", "-p", folder / "env", *channel, package)

    return cached(f"conda-{package}", fill) / "env" / "bin"


def find(program, package=None):
    """Return a program from PATH, else from its conda-forge package."""
    return _on_path(program) or conda_forge(package or program) / program


def _on_path(program):
    check_allowed()
    found = shutil.which(program)
    return Path(found) if found else None


def _beside(program):
    """The environment in which a program finds its siblings: npm its node, the builder its go."""
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


def go():
    return find("go")


def _go(*arguments, cwd):
    install(go(), *arguments, cwd=cwd, env=_beside(go()) | {"CGO_ENABLED": "0", "GOWORK": "off"})


def node():
    return find("node", "nodejs")


def npm_install(name, *packages):
    """Install npm packages into the cache folder `name`, and return its `node_modules`."""

    def fill(folder):
        npm = find("npm", "nodejs")
        flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
        install(npm, "install", "--prefix", folder, *flags, *packages, env=_beside(npm))

    return cached(name, fill) / "node_modules"


def traceql_grammar():
    return npm_install("traceql", "@grafana/lezer-traceql@1", "@lezer/lr@1")


def azurite():
    return npm_install("azurite-3.35.0", "azurite@3.35.0") / "azurite/dist/src/blob/main.js"


def pip_install(name, *packages):
    """Install Python packages into an environment of their own in the cache, and return its `bin` folder."""

    def fill(folder):
        uv = Path(sys.executable).with_name("uv")
        install(uv, "venv", "--python", sys.executable, folder / "env")
        install(uv, "pip", "install", "--compile-bytecode", "--python", folder / "env", *packages)

    digest = hashlib.sha256(repr([sys.version, list(packages)]).encode()).hexdigest()
    return cached(f"{name}-{digest[:16]}", fill) / "env/bin"


def azure_monitor():
    """A Python with our dependencies and Azure's distribution, which pins an OpenTelemetry of its own."""
    project = tomllib.loads((CONFIGS.parent / "pyproject.toml").read_text())["project"]
    return (
        pip_install("azure-monitor", "azure-monitor-opentelemetry==1.8.12", *project["dependencies"])
        / "python"
    )


def oidc_provider():
    """Its last release for Python 3.11 fails on the Authlib that the inbox uses."""
    return pip_install("oidc", "oidc-provider-mock==0.3.4", "authlib>=1.6,<1.7") / "oidc-provider-mock"


def collector():
    if stock := _on_path("otelcol-contrib"):
        return stock
    manifest = CONFIGS / "builder.yaml"
    parsed = yaml.safe_load(manifest.read_bytes())
    dist = parsed["dist"]

    def fill(folder):
        builder = f"go.opentelemetry.io/collector/cmd/builder@v{dist['version']}"
        _go("run", builder, "--config", manifest, cwd=folder)

    digest = hashlib.sha256(yaml.safe_dump(parsed).encode()).hexdigest()  # a new comment is no new build
    return cached(f"collector-{digest[:16]}", fill) / dist["output_path"] / dist["name"]


def jaeger():
    def fill(folder):
        _go("mod", "init", "jaeger-build", cwd=folder)
        _go("get", "-tool", f"{JAEGER}@{JAEGER_VERSION}", cwd=folder)
        _go("build", "-trimpath", "-ldflags=-s -w", "-o", "jaeger", JAEGER, cwd=folder)

    return _on_path("jaeger") or cached(f"jaeger-{JAEGER_VERSION}", fill) / "jaeger"


def jaeger_ui():
    """The folder of UI files for a Jaeger built here, or None for a release, which has its own."""
    if _on_path("jaeger"):
        return None
    return cached("jaeger-ui", lambda folder: jaeger_assets.copy(find("jaeger-all-in-one"), folder))


def litewitness():
    """The folder with a real transparency-log witness, `litewitness`, and its `witnessctl`."""

    def fill(folder):
        module = "filippo.io/torchwood"
        _go("mod", "init", "witness-build", cwd=folder)
        commands = [f"{module}/cmd/{name}" for name in ("litewitness", "witnessctl")]
        _go("get", "-tool", *(f"{command}@{TORCHWOOD_VERSION}" for command in commands), cwd=folder)
        _go("build", "-trimpath", "-o", f"{folder}/", *commands, cwd=folder)

    return cached(f"litewitness-{TORCHWOOD_VERSION}", fill)


def ssh_agent():
    """`litewitness` keeps its key in one."""
    return find("ssh-agent", "openssh")


def prometheus():
    return find("prometheus")


def seaweedfs():
    return find("weed", "seaweedfs")


def postgres_bindir():
    """Debian keeps the server's programs off PATH, and may have `pg_config` without a server."""
    candidates = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    initdb = candidates[0] if candidates else find("initdb", "postgresql")
    return initdb.resolve().parent


def python(version):
    """A version manager may have put a name on PATH that does not run."""
    name = f"python{version}"
    found = _on_path(name)
    if found and subprocess.run([found, "--version"], capture_output=True).returncode == 0:
        return found
    return conda_forge(f"python={version}") / name


def docker_compose():
    return find("docker-compose")


def main(names):
    quick = [postgres_bindir, seaweedfs, prometheus, docker_compose, go, node, traceql_grammar, jaeger_ui]
    by_name = {
        program.__name__: program
        for program in [
            *quick,
            ssh_agent,
            litewitness,
            azurite,
            azure_monitor,
            oidc_provider,
            collector,
            jaeger,
        ]
    }
    if unknown := set(names) - set(by_name):
        sys.exit(f"Unknown: {', '.join(sorted(unknown))}. Choose from {', '.join(by_name)}.")
    missing = False
    for name in names or by_name:
        try:
            print(f"{name}: {by_name[name]()}", flush=True)
        except (pytest.skip.Exception, pytest.fail.Exception) as reason:
            print(f"{name}: unavailable: {reason}", file=sys.stderr)
            missing = True
    return 1 if missing and os.environ.get("CI") else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
