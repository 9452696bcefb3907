PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= splitfl/transport/wire

.PHONY: demo bytecode test test-slow test-extended test-gpu lint stubs check-stubs

demo: $(VENV)/.installed
	$(BIN)/splitfl launch

test: bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not extended"

test-slow: bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m "slow and not extended"

test-extended: bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m extended

# The tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the package again.
bytecode: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q splitfl

# The torch engine's tests on a GPU, and then LoRA in bf16 on a model of 1.7B parameters, beside transformers and peft.
test-gpu: $(VENV)/.installed-dev
	SPLITFL_TEST_DEVICE=gpu $(BIN)/pytest tests/engines/test_engines.py -k torch
	SPLITFL_TEST_DEVICE=gpu SPLITFL_BENCHMARK_MODEL=HuggingFaceTB/SmolLM2-1.7B $(BIN)/python -m benchmarks --only lora

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=$(STUBS) --pyi_out=$(STUBS) splitfl.proto attested.proto

check-stubs:
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) stubs STUBS="$$fresh" && \
	for file in "$$fresh"/*; do diff "$$file" "splitfl/transport/wire/$${file##*/}" || exit 1; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@ $(VENV)/.installed
