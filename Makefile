# Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The real CuPy has a folder of its own, so that nothing else finds it.
DRY_CUPY := $(VENV)/dry-cupy

# The oracle, leak, input and compatibility tests, on the backend that compiles nothing.
QUICK := tests/released tests/data tests/metrics/test_functions.py \
	$(addprefix tests/encoding/test_,against_oracle.py batches.py errors.py known_answers.py leaks.py schemes.py)

.PHONY: demo quick test test-gpu gpu-plan lint bench

demo: $(VENV)/.has-demo
	$(BIN)/python examples/demo.py

quick: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -x --hypothesis-profile brief -k "not (numba or cupy or cudf or dask or pickle)" $(QUICK) $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup -q $(ARGS)

# This one installs nothing: it uses the Python that has your CuPy.
test-gpu:
	$(if $(wildcard $(VENV)/lib/*/site-packages/cupy),$(BIN)/python,$(PYTHON)) -m tests.gpu.hardware $(ARGS)

gpu-plan: $(VENV)/.has-test $(DRY_CUPY)/.installed
	PYTHONPATH=$(DRY_CUPY) $(BIN)/python -m tests.gpu.plan $(ARGS)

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

$(DRY_CUPY)/.installed: tests/gpu/dry-requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(DRY_CUPY) --requirement $<
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
