PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-thorough test-slow lint docs docs-check notebooks benchmark

demo: $(VENV)/.demo
	$(BIN)/python scripts/demo.py

test: $(VENV)/.test
	$(PYTEST)

test-thorough: $(VENV)/.test
	$(PYTEST) -m "thorough and not slow"

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/python scripts/build_api_reference.py

docs-check: $(VENV)/.dev
	$(BIN)/python scripts/build_api_reference.py --check

notebooks: $(VENV)/.dev $(VENV)/.demo
	$(BIN)/python -m nbconvert --to notebook --execute --inplace notebooks/*.ipynb

benchmark: $(VENV)/.bench
	$(BIN)/python scripts/benchmark.py
	$(BIN)/python scripts/benchmark_scale.py
	$(BIN)/python scripts/benchmark_networks.py
	$(BIN)/python scripts/benchmark_regress.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
