PYTHON ?= python3
VENV := .venv
PEERS := .venv-peers
BIN := $(VENV)/bin
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -q -n 2 --dist loadgroup

.PHONY: demo test test-slow test-all lint bench

demo: $(VENV)/.installed
	$(BIN)/paceline train CartPole-v1 --out runs/demo --force
	$(BIN)/paceline evaluate runs/demo

test: $(VENV)/.installed-test
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow

test-all: $(VENV)/.installed-dev
	$(PYTEST)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-torch $(PEERS)/.installed
	$(BIN)/python benchmarks/speed.py $(PEERS)/bin/python

$(PEERS)/.installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -q -r $<
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[test]'
	touch $(VENV)/.installed $@

$(VENV)/.installed-dev: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[dev]'
	touch $(VENV)/.installed $(VENV)/.installed-test $@

# Too large for the extra dev. Without these, the tests of PyTorch modules are skipped.
$(VENV)/.installed-torch: $(VENV)/.installed-dev
	$(BIN)/pip install -q torch==2.13.0 stable-baselines3==2.9.2
	touch $@
