PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: example test lint packages bench gpu-test gpu-bench

example: $(VENV)/.jax
	$(BIN)/python examples/event_heap.py

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto -rfEs

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

packages:
	$(PYTHON) tools/try_packages.py

bench: $(VENV)/.bench
	$(BIN)/pip install -q --no-deps -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

gpu-test: $(VENV)/.dev $(VENV)/.gpu
	$(BIN)/pytest -q tests/cuda --gpu

gpu-bench: $(VENV)/.bench $(VENV)/.gpu
	$(BIN)/python -m benchmarks.cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
