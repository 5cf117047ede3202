PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ISOLATED := tests/peers/loopback_only.sh
# The folder with the benchmarks' public data files; docs/performance.md names them.
DATA ?= ../shared/data

.PHONY: install quickstart test lint test-peers bench models

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/python -m crucible_hydra +experiment=quickstart

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fetched beforehand, because peers run with no network.
models: install
	$(BIN)/python -c "from transformers import pipeline; \
		[pipeline('text-generation', name) for name in ('HuggingFaceTB/SmolLM2-135M-Instruct', 'distilbert/distilgpt2')]"

test-peers: models
	$(PIP) --editable '.[ray]'
	tests/peers/install_skyrl.sh
	tests/peers/install_sdk_latest.sh
	$(ISOLATED) $(BIN)/python -m pytest -m peers

bench: models
	$(PIP) tinker-cookbook==0.6.1
	$(ISOLATED) $(BIN)/python -m benchmarks.pipeline
	$(ISOLATED) $(BIN)/python -m benchmarks.client_cpu
	$(ISOLATED) $(BIN)/python -m benchmarks.local_training --data-dir $(DATA)
	$(ISOLATED) $(BIN)/python -m benchmarks.local_generation --data-dir $(DATA)
	$(ISOLATED) $(BIN)/python -m benchmarks.data_preparation
	$(ISOLATED) $(BIN)/python -m benchmarks.best_query
	$(ISOLATED) $(BIN)/python -m benchmarks.long_run_memory
	$(ISOLATED) $(BIN)/python -m benchmarks.sweep_pruning $(DATA)/alpaca_instruction_data.json
