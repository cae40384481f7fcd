# Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup
# Without bytecode, since most of what is installed is never imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

# The oracle, leak, input and compatibility tests, on the backend that compiles nothing.
QUICK := tests/released tests/data tests/metrics/test_functions.py \
	$(addprefix tests/encoding/test_,against_oracle.py batches.py errors.py known_answers.py leaks.py schemes.py)

.PHONY: demo demo-emulator quick test test-all test-slow test-emulator test-lowest test-gpu gpu-plan lint bench emulator-colab emulator-newest

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

demo-emulator: $(VENV)/.has-demo emulator-colab
	$(BIN)/python -m tests.emulator examples/demo.py

quick: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -x --hypothesis-profile brief -m "not (slow or device)" -k "not (numba or dask or pickle)" $(QUICK) $(ARGS)

test: $(VENV)/.has-test emulator-colab
	$(PYTEST) --emulator=colab -m "not slow" $(ARGS)

test-all: test test-slow test-emulator test-lowest

test-slow: $(VENV)/.has-test $(VENV)/.has-spark
	$(PYTEST) -m "slow and not device" $(ARGS)

# Every test of the GPU backends, on each CuPy. The second run is compiled for an H100.
test-emulator: $(VENV)/.has-test emulator-colab emulator-newest
	$(PYTEST) --emulator=colab -m device $(ARGS)
	$(PYTEST) --emulator=newest --emulator-sm=90 -m device $(ARGS)

# On the versions that Kaggle has, in an environment of its own, and as on its P100, where cuDF is never imported.
test-lowest:
	PIP_CONSTRAINT="$$PIP_CONSTRAINT tests/lowest.txt" $(MAKE) test VENV=$(VENV)/lowest ARGS='--emulator-sm=60 --emulator-pool $(ARGS)'

# This one installs nothing: it uses the Python that has your CuPy.
test-gpu:
	$(if $(wildcard $(VENV)/lib/*/site-packages/cupy),$(BIN)/python,$(PYTHON)) -m tests.gpu.hardware $(ARGS)

gpu-plan: $(VENV)/.has-test emulator-colab
	$(BIN)/python -m tests.gpu.plan $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# A CuPy that is installed already stays in reach, so that the demo and the tests use the GPU.
$(BIN)/python:
	$(PYTHON) -m venv $$($(PYTHON) -c "import cupy" 2>/dev/null && echo --system-site-packages) $(VENV)

# Where the emulator cannot run, nothing is installed, and its tests skip.
emulator-colab emulator-newest: emulator-%: $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(VENV)/emulator/%/.installed)

$(VENV)/emulator/%/.installed: tests/emulator/%.txt | $(BIN)/python
	$(INSTALL) --upgrade --no-deps --target $(@D) --requirement $<
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
