# `make` alone lists the targets. Each one sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint bench bench-quick clean

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 14

demo: $(VENV)/.demo ## Turn real photographs from NCHW to NHWC
	PATH="$(abspath $(BIN)):$$PATH" sh samples/demo.sh

test: $(VENV)/.test ## Run the tests
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint ## Check style and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/.bench ## Measure speed and memory; ARGS=kernels picks a suite
	$(BIN)/python -m benchmarks $(ARGS)

bench-quick: $(VENV)/.bench ## The same with fewer cases, for use while tuning
	$(BIN)/python -m benchmarks --quick $(ARGS)

clean: ## Remove what the other targets made
	rm -rf $(VENV) .tools build demo dist *.egg-info benchmarks/results

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@

include gpu.mk
