PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
ISOLATED := tests/peers/loopback_only.sh
# The folder with the benchmarks' public data files; docs/performance.md names them.
DATA ?= ../shared/data
# These import tinker-cookbook, which has an environment of its own.
COOKBOOK_TESTS := tests/peers/test_cookbook_data.py
# These need agent frameworks and benchmark harnesses, which have another.
AGENT_TESTS := tests/peers/test_agent_frameworks.py tests/peers/test_harnesses.py

.PHONY: install quickstart test lint test-peers test-gpu bench-peers bench bench-gpu models

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/python -m crucible_hydra +experiment=quickstart

# Bytecode is kept, since each process that a test starts would otherwise compile its code again.
# Three workers keep two cores busy while a test waits for a process.
# A card is hidden, since the tests expect the CPU's float32.
test: install
	PYTHONDONTWRITEBYTECODE= CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest --numprocesses 3 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fetched beforehand, because peers run with no network.
models: install
	$(BIN)/python -c "from transformers import pipeline; \
		[pipeline('text-generation', name) for name in ('HuggingFaceTB/SmolLM2-135M-Instruct', 'distilbert/distilgpt2')]; \
		pipeline('image-text-to-text', 'HuggingFaceTB/SmolVLM-256M-Instruct')"

test-peers: models
	$(PIP) --editable '.[ray]'
	tests/peers/install_skyrl.sh
	tests/peers/install_sdk_latest.sh
	tests/peers/install_cookbook.sh
	tests/peers/install_agents.sh
	CUDA_VISIBLE_DEVICES= $(ISOLATED) $(BIN)/python -m pytest -m peers $(addprefix --ignore ,$(COOKBOOK_TESTS) $(AGENT_TESTS))
	$(ISOLATED) .venv-cookbook/bin/python -m pytest -m peers $(COOKBOOK_TESTS)
	$(ISOLATED) .venv-agents/bin/python -m pytest -m peers $(AGENT_TESTS)

test-gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA card.')"
	$(PIP) --editable '.[gpu]'
	$(BIN)/python -m pytest tests/local/test_gpu.py

# SIZES=tiny checks the harness, and needs no card.
bench-gpu: models
	$(if $(filter tiny,$(SIZES)),,$(PIP) --editable '.[gpu]')
	$(ISOLATED) $(BIN)/python -m benchmarks.local_gpu $(SIZES)

bench-peers: models
	tests/peers/install_cookbook.sh
	benchmarks/install_llama_cpp.sh

bench: bench-peers
	CUDA_VISIBLE_DEVICES= $(ISOLATED) $(BIN)/python -m benchmarks --data-dir $(DATA) $(if $(FULL),--full) $(BENCHMARKS)
