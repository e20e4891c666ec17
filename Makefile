# Each target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, each of the many interpreters that the tests start may compile torch anew.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
SOURCES := pyproject.toml CMakeLists.txt $(shell find xla_data/_native/src -type f)

.PHONY: bench benchmarks test test-install lint fuzz

bench: .venv/installed
	$(BIN)/xla-data bench

benchmarks: .venv/installed-dev
	$(INSTALL) --group peers
	$(BIN)/python -m benchmarks $(SECTIONS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

test-install: .venv/installed-dev
	$(BIN)/pytest tests/install/check_distributions.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

FUZZ_SECONDS ?= 20
fuzz: .venv/installed-dev
	PYTHON=$(BIN)/python tests/fuzz/run $(FUZZ_SECONDS)

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/installed: $(SOURCES) | $(BIN)/uv
	$(INSTALL) --editable ".[xla]"
	touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/uv
	$(INSTALL) --editable ".[xla,vision,formats,ray]" --group test --group lint
	touch $@ .venv/installed
