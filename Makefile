PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: audit test test-quick test-slow lint

audit: $(READY)
	$(BIN)/smoothmark audit $(ARGS)

# Two single-threaded workers: the test models are too small to benefit from more threads. tests/memory_plugin.py
# bounds each worker's memory.
PARALLEL_PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test: $(READY)
	$(PARALLEL_PYTEST) -m "not slow" $(ARGS)

test-quick: $(READY)
	$(PARALLEL_PYTEST) -m "quick and not slow" $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	sh scripts/install-torch $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
