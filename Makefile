# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --editable .

.PHONY: demo test stack bench soak dev

demo: .venv/.installed
	$(BIN)/maf-audit demo

test: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

# A Collector and Jaeger on loopback, until Ctrl-C.
stack: dev
	$(BIN)/python -m tests.support.stack

# ARGS="overhead verify" chooses parts, and ARGS=--help lists them.
bench: dev
	$(INSTALL) --group bench
	$(BIN)/python -m benchmarks $(ARGS)

# The fault tests at full length. SEED=n chooses other moments to strike.
soak: dev
	SOAK=1 $(BIN)/pytest tests/faults --timeout=3600 --durations=5 -s

dev: .venv/.installed-dev

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

.venv/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL)
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --requirements pyproject.toml --all-extras --group dev
	@touch $@ .venv/.installed
