PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/tellback demo

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

# Without the prerequisite, so that it also runs offline: make gpu-check BIN=/your/environment/bin
gpu-check:
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --quiet tests/models/packed
	$(BIN)/python perf/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
