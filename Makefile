PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PEERS := .rigs/peers
# Tests of clusters mostly wait, and a file's tests share its fixtures.
PARALLEL ?= --numprocesses=3 --dist=loadfile --no-loadscope-reorder
# The requirements of one of pyproject.toml's dependency groups.
pinned = $$($(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["dependency-groups"]["$(1)"])')
packages_of = $(1)/lib/python*/site-packages

.PHONY: install demo lint test-fast test test-full rigs peers docs

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/train

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-fast: $(INSTALLED)
	$(BIN)/pytest --numprocesses=auto --dist=worksteal --fast

test: lint
	$(BIN)/pytest $(PARALLEL)

test-full: lint rigs
	$(BIN)/pytest $(PARALLEL) --full

# The real frameworks, Ray, Apptainer and OpenEnv, which tests check rlrun against.
rigs:

# What the benchmarks measure rlrun against. They stay out of $(VENV), since verl cannot train beside this TRL.
peers: $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(PEERS)
	realpath $(call packages_of,$(VENV)) >"$$(echo $(call packages_of,$(PEERS)))/borrowed.pth"
	$(BIN)/pip --python $(PEERS)/bin/python install --quiet --no-build-isolation --editable . $(call pinned,benchmarks)

# The generated pages.
docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

$(INSTALLED): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlrun needs Python 3.11+: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# Each adds its environment to `rigs`.
include tests/rigs/*.mk
