import multiprocessing
import random

import pytest

from tests.faults import SEED


@pytest.fixture(autouse=True)
def _in_an_empty_folder(isolated):
    """The ledger, the stored requests and PostgreSQL's keys go to the working folder."""


@pytest.fixture
def rng(request):
    return random.Random(f"{SEED} {request.node.name}")


@pytest.fixture
def start(isolated, monkeypatch, pytestconfig):
    """Runs a function of `workers` in a process of its own, forked from one that has done the imports."""
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    multiprocessing.set_forkserver_preload(["pytest", "tests.faults.workers"])
    started = []

    def start(function, *arguments, method="forkserver"):
        process = multiprocessing.get_context(method).Process(target=function, args=arguments)
        process.start()
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.join()
