# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements-dev.txt
# The tests start Python hundreds of times, and without bytecode each start compiles MAF again.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal

.PHONY: demo inbox test test-all lint stack bench soak dev lock

demo: .venv/.installed
	$(BIN)/maf-audit demo

# The approvers' page, on a demo agent, until Ctrl-C.
inbox: .venv/.installed
	$(INSTALL) --extra inbox --requirements pyproject.toml
	$(BIN)/maf-audit inbox --demo --open --port 0

# Each test is in one of these two runs: tests/support/marking.py says which.
# The first keeps its files in memory where it can, since waiting for the disk would double its time.
test: lint
	TMPDIR=$(wildcard /dev/shm) $(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# A Collector and Jaeger on loopback, until Ctrl-C.
stack: dev
	$(BIN)/python -m tests.support.stack

# ARGS="overhead verify" chooses parts, and ARGS=--help lists them.
bench: dev
	$(INSTALL) --group bench --constraints $(LOCK)
	$(BIN)/python -m benchmarks $(ARGS)

# The fault tests at full length. SEED=n chooses other moments to strike.
soak: dev
	SOAK=1 $(BIN)/pytest tests/faults --timeout=3600 --durations=5 -s

dev: .venv/.installed-dev

# Brings the lock into step with pyproject.toml. ARGS=--upgrade also renews every version.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--custom-compile-command "make lock" --output-file $(LOCK) $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL)
	@touch $@

.venv/.installed-dev: pyproject.toml $(LOCK) | $(BIN)/uv
	$(INSTALL) --exact --requirements $(LOCK)
	@touch $@ .venv/.installed
