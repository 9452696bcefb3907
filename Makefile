PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= splitfl/transport/wire

.PHONY: demo bytecode test test-slow test-extended test-pretend-gpu test-gpu lint stubs check-stubs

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

# Apart from the other tests, because the pretend device changes torch for the whole process.
test-pretend-gpu: bytecode
	SPLITFL_TEST_DEVICE=pretend $(BIN)/pytest -n 2 --dist worksteal -m "not cuda" tests/gpu

# The same tests on a real GPU, with those of CUDA itself, and then LoRA on 1.7B parameters beside peft.
test-gpu: export HF_HUB_OFFLINE = 1
test-gpu: export USE_HUB_KERNELS = 0
test-gpu: bytecode
	SPLITFL_TEST_DEVICE=gpu $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal tests/gpu tests/engines/test_engines.py -k "gpu or (torch and not mindspore)"
	$(BIN)/python -m benchmarks.gpu 1.7B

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
