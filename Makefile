PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: book test test-all lint notebooks readme

# More flags for `sare run`: make book ARGS="--dataset gsm8k --n 200"
book: .venv/installed
	$(BIN)/sare run $(ARGS)

# Two files at a time, on a thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

# Also those that need a real model, a browser, Slurm or a whole book.
test-all: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The README's opening answer, verdicts and picture, from a book of the recorded runs.
readme: .venv/installed-dev
	$(BIN)/sare book --out output/recorded
	$(BIN)/python -m docs.readme output/recorded

# --sync keeps whichever side of a pair was edited last.
notebooks: .venv/installed
	$(BIN)/jupytext --sync notebooks/*.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@
